# The executable and the Python extension both hold it.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(opwright_bench STATIC EXCLUDE_FROM_ALL)
opw_add_sources(opwright_bench ${sources})
target_link_libraries(opwright_bench PUBLIC opwright_problem)
