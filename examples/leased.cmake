# Gives each test of a CMake project a lease. The project needs no change:
#
#   cmake -B build -DCMAKE_PROJECT_INCLUDE=/path/to/leased.cmake
#   ctest --test-dir build -j 8
#
# CMake reads this file as it configures, and ctest reads it again before its lists of tests.

if(NOT LEASED_IN_CTEST)
  if(CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
    set(LEASED_WAIT_SECONDS 3600 CACHE STRING "The longest wait for a lease")
    file(WRITE "${CMAKE_BINARY_DIR}/leased-tests.cmake"
      "set(LEASED_IN_CTEST ON)\n"
      "set(LEASED_PROJECT [==[${CMAKE_PROJECT_NAME}]==])\n"
      "set(LEASED_WAIT_SECONDS ${LEASED_WAIT_SECONDS})\n"
      "include([==[${CMAKE_CURRENT_LIST_FILE}]==])\n")
  endif()
  # In every folder that calls project(), so that ctest can be started from it.
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${CMAKE_BINARY_DIR}/leased-tests.cmake")
  return()
endif()
if(COMMAND _add_test)
  return()
endif()

# A list would lose empty arguments, and split those with a semicolon.
macro(leased_quote_from first)
  set(quoted "")
  set(at ${first})
  while(at LESS ARGC)
    string(APPEND quoted " [=====[\n${ARGV${at}}]=====]")
    math(EXPR at "${at} + 1")
  endwhile()
endmacro()

# The size is learned under the test's name, so it holds in any build folder.
function(add_test name)
  leased_quote_from(1)
  set(options "--name=${name}" "--project=${LEASED_PROJECT}" "--timeout=${LEASED_WAIT_SECONDS}s")
  cmake_language(EVAL CODE "_add_test(\"\${name}\" leasectl run --announce \${options} -- ${quoted})")
endfunction()

# A test's TIMEOUT starts over when it has its lease.
function(set_tests_properties)
  leased_quote_from(0)
  cmake_language(EVAL CODE "_set_tests_properties(${quoted})")
  if(quoted MATCHES "^(.*PROPERTIES]=====]).*\nTIMEOUT]=====] \\[=====\\[\n(([0-9]+)[.0-9]*)]")
    if(CMAKE_MATCH_2 GREATER 0)
      math(EXPR with_wait "${CMAKE_MATCH_3} + ${LEASED_WAIT_SECONDS} + 60")
      cmake_language(EVAL CODE "_set_tests_properties(${CMAKE_MATCH_1} TIMEOUT ${with_wait}
        TIMEOUT_AFTER_MATCH \"${CMAKE_MATCH_2};leasectl: the lease is granted\")")
    endif()
  endif()
endfunction()
