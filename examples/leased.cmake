# Gives each test of a CMake project a lease. The project needs no change:
#
#   cmake -B build -DCMAKE_PROJECT_INCLUDE=/path/to/leased.cmake
#   ctest --test-dir build -j 8
#
# CMake reads this file as it configures, and ctest reads it again before its lists of tests.

if(NOT LEASED_IN_CTEST)
  # First in every folder, since ctest can be started from any.
  function(leased_include_under folder)
    get_property(others DIRECTORY "${folder}" PROPERTY TEST_INCLUDE_FILES)
    set_property(DIRECTORY "${folder}"
      PROPERTY TEST_INCLUDE_FILES "${CMAKE_BINARY_DIR}/leased-tests.cmake" ${others})
    get_property(children DIRECTORY "${folder}" PROPERTY SUBDIRECTORIES)
    foreach(child IN LISTS children)
      leased_include_under("${child}")
    endforeach()
  endfunction()

  if(CMAKE_CURRENT_SOURCE_DIR STREQUAL CMAKE_SOURCE_DIR)
    set(LEASED_WAIT_SECONDS 3600 CACHE STRING "The longest wait for a lease")
    file(WRITE "${CMAKE_BINARY_DIR}/leased-tests.cmake"
      "set(LEASED_IN_CTEST ON)\n"
      "set(LEASED_PROJECT [==[${CMAKE_PROJECT_NAME}]==])\n"
      "set(LEASED_WAIT_SECONDS ${LEASED_WAIT_SECONDS})\n"
      "include([==[${CMAKE_CURRENT_LIST_FILE}]==])\n")
    cmake_language(DEFER CALL leased_include_under "${CMAKE_BINARY_DIR}")
  endif()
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
function(add_test name program)
  leased_quote_from(2)
  if(NOT IS_ABSOLUTE "${program}" AND EXISTS "${program}" AND NOT IS_DIRECTORY "${program}")
    # As ctest would find it: in the build folder that it is reading.
    execute_process(COMMAND pwd -P OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE)
    set(program "${folder}/${program}")
  endif()
  cmake_language(EVAL CODE "_add_test(\"\${name}\" leasectl run --announce \"--name=\${name}\"
    \"--project=\${LEASED_PROJECT}\" --timeout=${LEASED_WAIT_SECONDS}s -- \"\${program}\" ${quoted})")
  if(IS_ABSOLUTE "${program}")  # or one that was never built would pass under WILL_FAIL
    _set_tests_properties("${name}" PROPERTIES REQUIRED_FILES "${program}")
  endif()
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
