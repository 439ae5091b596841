"""`make bench`: the bundled engine against llama.cpp, on this machine."""
