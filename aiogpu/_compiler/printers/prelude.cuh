// What every generated kernel starts with. It includes nothing, so it needs only NVRTC.

typedef signed char int8;
typedef unsigned char uint8;
typedef short int16;
typedef unsigned short uint16;
typedef int int32;
typedef unsigned int uint32;
typedef long long int64;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;
#define F __device__ __forceinline__

template <class T> struct alignas(2 * sizeof(T)) Complex {
    T real, imag;
    Complex() = default;
    F Complex(T real, T imag = 0) : real(real), imag(imag) {}
    template <class U> F Complex(Complex<U> z) : real(z.real), imag(z.imag) {}
    F Complex operator-() const { return {-real, -imag}; }
    F Complex operator+(Complex z) const { return {real + z.real, imag + z.imag}; }
    F Complex operator-(Complex z) const { return {real - z.real, imag - z.imag}; }
    F Complex operator*(Complex z) const {
        return {real * z.real - imag * z.imag, real * z.imag + imag * z.real};
    }
    F bool operator==(Complex z) const { return real == z.real && imag == z.imag; }
    F bool operator!=(Complex z) const { return !(*this == z); }
};
typedef Complex<float> complex64;
typedef Complex<double> complex128;

// Division rounds down, as in Python. Dividing an integer by zero gives zero, as in NumPy.
F uint64 floor_divide(uint64 a, uint64 b) { return b ? a / b : 0; }
F uint64 floor_remainder(uint64 a, uint64 b) { return b ? a % b : 0; }
F int64 floor_divide(int64 a, int64 b) {
    if (b == 0 || b == -1) return (int64)((uint64)a * (uint64)b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
F int64 floor_remainder(int64 a, int64 b) {
    if (b == 0 || b == -1) return 0;
    int64 rest = a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> F T left_shift(T a, T b) { return (uint64)b < 64 ? (T)((uint64)a << b) : 0; }
template <class T> F T right_shift(T a, T b) { return (uint64)b < 64 ? a >> b : a >> 63 >> 1; }
template <class T> F T add(T a, T b) { return a + b; }
template <class T> F T minimum(T a, T b) { return b < a || b != b ? b : a; }
template <class T> F T maximum(T a, T b) { return b > a || b != b ? b : a; }
template <class T, class U> F T to_integer(U x) { return x != x ? (T)(1ULL << 63) : (T)x; }

template <int bytes> struct Word { typedef uint32 type; };
template <> struct Word<8> { typedef uint64 type; };
template <class T, class U> F T bits(U x) { T y; memcpy(&y, &x, sizeof y); return y; }
#define WORD typename Word<sizeof(T)>::type

template <class T> F T atomic_cas(T* p, T expected, T x) {
    return bits<T>(atomicCAS((WORD*)p, bits<WORD>(expected), bits<WORD>(x)));
}
template <class T> F T atomic_exchange(T* p, T x) {
    return bits<T>(atomicExch((WORD*)p, bits<WORD>(x)));
}
template <class T> F T atomic_add(T* p, T x) { return atomicAdd(p, x); }
F int64 atomic_add(int64* p, int64 x) { return atomicAdd((uint64*)p, (uint64)x); }
template <bool greatest, class T> F T atomic_extreme(T* p, T x) {
    T old = *(volatile T*)p;
    while (x == x && (old != old || (greatest ? x > old : x < old))) {
        T seen = atomic_cas(p, old, x);
        if (bits<WORD>(seen) == bits<WORD>(old)) break;
        old = seen;
    }
    return old;
}
template <class T> F T atomic_min(T* p, T x) { return atomicMin(p, x); }
template <class T> F T atomic_max(T* p, T x) { return atomicMax(p, x); }
F float atomic_min(float* p, float x) { return atomic_extreme<false>(p, x); }
F float atomic_max(float* p, float x) { return atomic_extreme<true>(p, x); }
F double atomic_min(double* p, double x) { return atomic_extreme<false>(p, x); }
F double atomic_max(double* p, double x) { return atomic_extreme<true>(p, x); }

// Combines one value from each of a block's threads, and gives all of them the result.
template <int threads, class T, T combine(T, T)> F T reduce(T x) {
    constexpr int warps = (threads + 31) / 32;
    __shared__ T partial[warps];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int width = threads % 32 && warp == warps - 1 ? threads % 32 : 32;
    const unsigned present = width == 32 ? ~0u : (1u << width) - 1;
#pragma unroll
    for (int offset = 16; offset; offset /= 2) {
        T other = __shfl_down_sync(present, x, offset);
        if (threads % 32 == 0 || lane + offset < width) x = combine(x, other);
    }
    if (lane == 0) partial[warp] = x;
    __syncthreads();
    x = partial[0];
#pragma unroll
    for (int other = 1; other < warps; other++) x = combine(x, partial[other]);
    __syncthreads();
    return x;
}
