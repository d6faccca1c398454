# For IDEs, other compilers and sanitizers; setup.py is the build that installs. The libraries land
# in <build>/fastcnn. See docs/maintainers/contributing.md.
cmake_minimum_required(VERSION 3.18)
project(fastcnn LANGUAGES CXX)

set(FASTCNN_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/fastcnn)
if(FASTCNN_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${FASTCNN_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${FASTCNN_SANITIZE})
elseif(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.14 REQUIRED COMPONENTS Interpreter Development.Module)

# Torch's own CMake package would demand a CUDA toolkit under a CUDA build of torch.
function(find_python_package name variable)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${name} is not installed for ${Python_EXECUTABLE}")
  endif()
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()
find_python_package(torch TORCH_FOLDER)
find_python_package(pybind11 PYBIND11_FOLDER)

add_library(stable_torch INTERFACE)
target_include_directories(stable_torch SYSTEM INTERFACE ${TORCH_FOLDER}/include)
target_compile_definitions(stable_torch INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_directories(stable_torch INTERFACE ${TORCH_FOLDER}/lib)
target_link_libraries(stable_torch INTERFACE torch_cpu c10)

find_package(Threads REQUIRED)
file(GLOB_RECURSE CORE_SOURCES CONFIGURE_DEPENDS csrc/core/*.cpp)
add_library(core STATIC ${CORE_SOURCES})
set_target_properties(core PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(core PUBLIC csrc)
target_compile_options(core PRIVATE -ffp-contract=fast -fno-math-errno -Wno-psabi)
target_link_libraries(core PUBLIC Threads::Threads)

file(GLOB TORCH_SOURCES CONFIGURE_DEPENDS csrc/torch/*.cpp)
add_library(_cpu MODULE ${TORCH_SOURCES})
set_target_properties(_cpu PROPERTIES PREFIX "" SUFFIX ".abi3.so")
target_link_libraries(_cpu PRIVATE core stable_torch ${CMAKE_DL_LIBS})

file(GLOB RUNTIME_SOURCES CONFIGURE_DEPENDS csrc/runtime/*.cpp)
Python_add_library(_runtime MODULE WITH_SOABI ${RUNTIME_SOURCES})
target_include_directories(_runtime SYSTEM PRIVATE ${PYBIND11_FOLDER}/include)
target_link_libraries(_runtime PRIVATE core)

# The CUDA fallback, where there is a compiler for it. It has a private copy of the CUDA runtime.
include(CheckLanguage)
if(NOT FASTCNN_SANITIZE)
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80 CACHE STRING "GPUs to compile for")
  enable_language(CUDA)
  file(GLOB CUDA_SOURCES CONFIGURE_DEPENDS csrc/cuda/*.cu csrc/cuda/*.cpp)
  add_library(_cuda MODULE ${CUDA_SOURCES})
  set_target_properties(_cuda PROPERTIES PREFIX "" SUFFIX ".abi3.so" CUDA_STANDARD 17
                        CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
  target_link_options(_cuda PRIVATE -Wl,--exclude-libs,ALL)
  target_link_libraries(_cuda PRIVATE stable_torch)
endif()
