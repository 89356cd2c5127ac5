# Gives each test of a CMake project a lease. The project needs no change:
#
#   cmake -B build -DCMAKE_PROJECT_INCLUDE=/path/to/leased.cmake
#   ctest --test-dir build -j 8
#
# CMake reads this file as it configures, and ctest reads it again before its lists of tests.

if(NOT LEASED_IN_CTEST)
  # Has ctest read this file first in every folder, since ctest can be started from any.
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
if(COMMAND leased_quote)
  return()
endif()

# No test is wrapped. `leasectl ctest` stays beside this run, and says how its tests are guarded.
execute_process(COMMAND leasectl ctest "--project=${LEASED_PROJECT}" --timeout=${LEASED_WAIT_SECONDS}s
  OUTPUT_VARIABLE leased_settings RESULT_VARIABLE leased_result)
set(LEASED_WAY error)
set(LEASED_ERROR "`leasectl ctest` failed (${leased_result}). Is leased on the PATH?")
cmake_language(EVAL CODE "${leased_settings}")

# Appends a value as a bracket argument. A list would lose empty arguments, and split those with a semicolon.
function(leased_quote into value)
  set(${into} "${${into}} [=====[\n${value}]=====]" PARENT_SCOPE)
endfunction()

if(LEASED_WAY STREQUAL "error")
  message(FATAL_ERROR "leased: ${LEASED_ERROR}")
elseif(LEASED_WAY STREQUAL "aside")
  return()
elseif(LEASED_WAY STREQUAL "metered")
  string(REGEX REPLACE ":$" "" leased_path "${LEASED_FOLDER}:$ENV{LD_LIBRARY_PATH}")
  set(ENV{LD_LIBRARY_PATH} "${leased_path}")
endif()

# Keeps the meter first in any LD_LIBRARY_PATH that the variable's value sets.
function(leased_keep_meter variable)
  if(LEASED_WAY STREQUAL "metered")
    string(REGEX REPLACE "(^|;)LD_LIBRARY_PATH=([^;])" "\\1LD_LIBRARY_PATH=${LEASED_FOLDER}:\\2"
      kept "${${variable}}")
    string(REGEX REPLACE "(^|;)LD_LIBRARY_PATH=(;|$)" "\\1LD_LIBRARY_PATH=${LEASED_FOLDER}\\2" kept "${kept}")
    if(kept MATCHES "LD_LIBRARY_PATH=")
      set(${variable} "${kept}" PARENT_SCOPE)
    endif()
  endif()
endfunction()

# Sets a test's time limit. ctest's clock cannot stop while a test waits, so it allows for the longest
# wait and a minute to spare, and leased keeps the test's own time. When that is up, leased prints a
# line on which ctest times the test out.
function(leased_time test seconds)
  get_property(keeps_ctests_clock GLOBAL PROPERTY "leased_unclocked_${test}")
  set_property(GLOBAL PROPERTY "leased_timeout_${test}" "${seconds}")
  if(seconds MATCHES "^([0-9]*)[.0-9]*$" AND seconds GREATER 0 AND NOT keeps_ctests_clock)
    set(spare_seconds 60) # so that leased, and not ctest, ends the longest wait
    math(EXPR with_wait "0${CMAKE_MATCH_1} + ${LEASED_WAIT_SECONDS} + ${spare_seconds}")
    _set_tests_properties("${test}" PROPERTIES TIMEOUT ${with_wait} ENVIRONMENT "LEASED_TEST_TIMEOUT=${seconds}"
      TIMEOUT_AFTER_MATCH "0.01;leased: the test's TIMEOUT has passed")
  elseif(NOT seconds STREQUAL "")
    _set_tests_properties("${test}" PROPERTIES TIMEOUT "${seconds}" ENVIRONMENT LEASED_TEST_TIMEOUT=0)
  endif()
endfunction()

# This and set_tests_properties replace ctest's own commands, which remain with a leading underscore.
function(add_test name)
  set(quoted "")
  set(word "")
  set(at 0)
  while(at LESS ARGC)
    string(COMPARE EQUAL "${word}" "--modify" is_modification)
    string(CONCAT word "${ARGV${at}}")  # set() would take CACHE or PARENT_SCOPE for a keyword
    if(at GREATER 0 AND NOT is_modification)
      leased_keep_meter(word)  # as in `cmake -E env`
    endif()
    leased_quote(quoted "${word}")
    if(is_modification AND word MATCHES "^LD_LIBRARY_PATH=" AND LEASED_WAY STREQUAL "metered")
      leased_quote(quoted --modify)
      leased_quote(quoted "LD_LIBRARY_PATH=path_list_prepend:${LEASED_FOLDER}")
    endif()
    math(EXPR at "${at} + 1")
  endwhile()
  cmake_language(EVAL CODE "_add_test(${quoted})")
  if(ARGC GREATER 2 AND ARGV1 MATCHES "(^|/)env$" AND ARGV2 MATCHES "^(-i?|--ignore-environment)$")
    set_property(GLOBAL PROPERTY "leased_unclocked_${name}" ON)  # leased cannot tell which test that is
  endif()
  if(LEASED_WAY STREQUAL "locked")
    set_tests_properties("${name}" PROPERTIES RESOURCE_LOCK leased)
  else()  # The size is learned under the test's name, so it holds in any build folder.
    string(HEX "${name}" hex)
    _set_tests_properties("${name}" PROPERTIES ENVIRONMENT "LEASED_TEST=${hex}"
      FAIL_REGULAR_EXPRESSION "leased: the test was refused GPU memory")  # its own process may be gone
    leased_time("${name}" "${LEASED_USUAL_TIMEOUT}")
  endif()
endfunction()

if(LEASED_WAY STREQUAL "locked")
  return()
endif()

function(set_tests_properties)
  set(count 0)
  while(count LESS ARGC AND NOT "${ARGV${count}}" STREQUAL "PROPERTIES")
    math(EXPR count "${count} + 1")
  endwhile()
  set(place 0)
  while(place LESS count)
    string(CONCAT test "${ARGV${place}}")
    math(EXPR place "${place} + 1")
    math(EXPR at "${count} + 2")
    while(at LESS ARGC)
      math(EXPR before "${at} - 1")
      leased_set("${test}" "${ARGV${before}}" "${ARGV${at}}")
      math(EXPR at "${at} + 2")
    endwhile()
  endwhile()
endfunction()

function(leased_set test property value)
  if(property STREQUAL "TIMEOUT")
    leased_time("${test}" "${value}")
    return()
  elseif(property STREQUAL "ENVIRONMENT")
    leased_keep_meter(value)
  elseif(property STREQUAL "ENVIRONMENT_MODIFICATION")
    string(APPEND value ";LD_LIBRARY_PATH=path_list_prepend:${LEASED_FOLDER}")
  elseif(property STREQUAL "TIMEOUT_AFTER_MATCH")  # ctest has only one, so this test keeps ctest's clock
    set_property(GLOBAL PROPERTY "leased_unclocked_${test}" ON)
    get_property(seconds GLOBAL PROPERTY "leased_timeout_${test}")
    leased_time("${test}" "${seconds}")
  endif()
  _set_tests_properties("${test}" PROPERTIES "${property}" "${value}")
endfunction()
