LIBRARY = "triton"
