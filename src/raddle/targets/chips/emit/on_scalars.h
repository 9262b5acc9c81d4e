// The functions of lanes.h, for scalars. ALONE makes a vector of one.
#define ON_SCALARS(name) INLINE float name(float x) { return name(ALONE(x))[0]; }
ON_SCALARS(magnitude) ON_SCALARS(power) ON_SCALARS(logarithm) ON_SCALARS(inverse_root) ON_SCALARS(exponential)
ON_SCALARS(natural_log) ON_SCALARS(log_of_1_plus) ON_SCALARS(sigmoid) ON_SCALARS(hyperbolic_tangent)
ON_SCALARS(square_root) ON_SCALARS(round_to_even) ON_SCALARS(round_down) ON_SCALARS(round_up)
INLINE float divide(float a, float b) { return divide(ALONE(a), ALONE(b))[0]; }
INLINE float exact_quotient(float a, float b) { return exact_quotient(ALONE(a), ALONE(b))[0]; }
INLINE float rounded(float x, int E, int M) { return rounded(ALONE(x), E, M)[0]; }
INLINE float widened(int bits, int E, int M) { return widened(ALONE(bits), E, M)[0]; }
INLINE int narrowed(float x, int E, int M) { return narrowed(ALONE(x), E, M)[0]; }
INLINE int truncated(float x) { return truncated(ALONE(x))[0]; }
INLINE int integer_power(int base, int exponent) { return integer_power(ALONE(base), ALONE(exponent))[0]; }
