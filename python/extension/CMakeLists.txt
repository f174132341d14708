find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_config_var('Py_GIL_DISABLED'))"
  OUTPUT_VARIABLE gil_disabled OUTPUT_STRIP_TRAILING_WHITESPACE)
if(gil_disabled EQUAL 1)
  message(FATAL_ERROR "Opwright does not support free-threaded Python, since the GIL guards its "
    "cache of plans. Use a Python with the GIL: ops release it while they compute.")
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
Python_add_library(_native MODULE ${sources})
set_target_properties(_native PROPERTIES SUFFIX .abi3.so)
target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030B0000)
target_link_libraries(_native PRIVATE opwright_bench)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_compile_options(_native PRIVATE -fno-plt) # a tiny call makes 30 calls into Python
  # Keep this copy of the library apart from a libopwright.so in the same process.
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _native DESTINATION opwright)
