cmake_minimum_required(VERSION 3.18)
project(ggml_products CXX)
option(LINK_STATIC "Link loadquant statically" OFF)

find_package(loadquant 0.2 REQUIRED)

# ggml's own CMake package also asks for what its other back ends need, such as Vulkan.
find_path(GGML_INCLUDE ggml-cpu.h REQUIRED)
find_library(GGML_BASE ggml-base REQUIRED)
find_library(GGML_CPU ggml-cpu REQUIRED)

add_executable(ggml_products ggml_products.cpp)
target_include_directories(ggml_products SYSTEM PRIVATE ${GGML_INCLUDE})
target_link_libraries(ggml_products PRIVATE $<IF:$<BOOL:${LINK_STATIC}>,loadquant::static,loadquant::loadquant>)
target_link_libraries(ggml_products PRIVATE ${GGML_CPU} ${GGML_BASE})
