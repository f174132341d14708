# Gives opwright::opwright and opwright::opwright_static.
include(${CMAKE_CURRENT_LIST_DIR}/opwright-targets.cmake)
