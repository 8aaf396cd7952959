# Makes an unchanged ggml engine use loadquant's encoders. Configure the engine with
#   -DCMAKE_PROJECT_INCLUDE=PREFIX/lib/cmake/loadquant/loadquantGgml.cmake
# For an engine other than llama.cpp and stable-diffusion.cpp, also set LOADQUANT_GGML_TARGETS to the targets that call
# ggml_quantize_chunk. loadquant is linked statically, so the engine needs no new library when it runs.
include_guard(GLOBAL)
if(CMAKE_VERSION VERSION_LESS 3.19)
  message(FATAL_ERROR "loadquantGgml.cmake needs CMake 3.19. With an older one, link the target loadquant::ggml")
endif()

function(_loadquant_link_ggml_targets)
  set(targets ${LOADQUANT_GGML_TARGETS})
  if(NOT targets)
    foreach(known llama stable-diffusion)
      if(TARGET ${known})
        list(APPEND targets ${known})
      endif()
    endforeach()
  endif()
  if(NOT targets)
    message(FATAL_ERROR "loadquant: set LOADQUANT_GGML_TARGETS to the targets that call ggml_quantize_chunk")
  endif()
  include("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/loadquantConfig.cmake")
  # The targets may be in directories that have already been read, and would not see the imported ones.
  set_target_properties(loadquant::ggml_static loadquant::static PROPERTIES IMPORTED_GLOBAL TRUE)
  foreach(target ${targets})
    # This is a private link. target_link_libraries would fail on a target that uses its form with no keywords.
    set_property(TARGET ${target} APPEND PROPERTY LINK_LIBRARIES loadquant::ggml_static)
    get_target_property(kind ${target} TYPE)
    if(kind MATCHES "STATIC|OBJECT")
      set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES $<LINK_ONLY:loadquant::ggml_static>)
    endif()
    message(STATUS "loadquant replaces ggml_quantize_chunk in ${target}")
  endforeach()
endfunction()

# The engine's targets exist only once its top directory has been read.
cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL _loadquant_link_ggml_targets)
