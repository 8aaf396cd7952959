cmake_minimum_required(VERSION 3.18)
project(ggml_products CXX)
option(LINK_STATIC "Link loadquant statically" OFF)

find_package(loadquant 0.1 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
find_package(Threads REQUIRED)

# ggml's own CMake package also asks for what its other back ends need, such as Vulkan.
find_path(GGML_INCLUDE ggml-cpu.h REQUIRED)
find_library(GGML_BASE ggml-base REQUIRED)
find_library(GGML_CPU ggml-cpu REQUIRED)

foreach(program ggml_products ggml_encoders)
    add_executable(${program} ${program}.cpp)
    target_include_directories(${program} SYSTEM PRIVATE ${GGML_INCLUDE})
    target_link_libraries(${program} PRIVATE $<IF:$<BOOL:${LINK_STATIC}>,loadquant::static,loadquant::loadquant>)
    target_link_libraries(${program} PRIVATE ${GGML_CPU} ${GGML_BASE} nlohmann_json::nlohmann_json Threads::Threads)
endforeach()
