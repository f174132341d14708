# The tools walk the private op tables, so they link the static library.
add_library(opwright_problem STATIC)
file(GLOB sources CONFIGURE_DEPENDS problem/*.c)
target_sources(opwright_problem PRIVATE ${sources})
target_include_directories(opwright_problem PUBLIC .)
target_link_libraries(opwright_problem PUBLIC opwright_static opwright_internals)

add_executable(opwright-bench)
file(GLOB sources CONFIGURE_DEPENDS bench/*.c)
opw_add_sources(opwright-bench ${sources})
target_link_libraries(opwright-bench PRIVATE opwright_problem)
install(TARGETS opwright-bench)
