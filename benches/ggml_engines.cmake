# ggml_engines.py builds the engines' C++ without optimization, to save time. The files that do work while weights are
# quantized keep the flags of a Release build, as all of ggml's C does.
include_guard(GLOBAL)

function(optimize_source target path)
  set_property(SOURCE "${CMAKE_SOURCE_DIR}/${path}" TARGET_DIRECTORY ${target} APPEND PROPERTY COMPILE_OPTIONS -O3)
endfunction()

function(optimize_sources)
  optimize_source(ggml-base ggml/src/gguf.cpp)
  if(TARGET llama)
    optimize_source(llama src/llama-quant.cpp)
    optimize_source(llama src/llama-model-loader.cpp)
  else()
    optimize_source(stable-diffusion src/model.cpp)
    # This one is not timed, but generating an image would be slow without it.
    optimize_source(ggml-cpu ggml/src/ggml-cpu/vec.cpp)
  endif()
endfunction()

cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL optimize_sources)
