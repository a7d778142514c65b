constexpr float ONE = 1;
