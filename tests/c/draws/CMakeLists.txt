# Random problems and their data, for the tests of every device. It needs no test framework.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(opwright_draws STATIC ${sources})
target_include_directories(opwright_draws PUBLIC ..)
target_link_libraries(opwright_draws PUBLIC opwright_problem)
