# The tools, the tests and the extension walk the private op tables, so they link the static library.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(opwright_problem STATIC EXCLUDE_FROM_ALL ${sources} ${PROJECT_SOURCE_DIR}/src/generated/test_data.c)
target_include_directories(opwright_problem PUBLIC ..)
target_link_libraries(opwright_problem PUBLIC opwright_static opwright_internals)
