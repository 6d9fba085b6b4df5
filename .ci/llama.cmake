# llama-cpp-python forces llama.cpp's library for command-line tools to be built, and never loads it.
set(LLAMA_BUILD_COMMON OFF)
