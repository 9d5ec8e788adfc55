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

template <class T> struct alignas(2 * sizeof(T)) Complex { T real, imag; };
typedef Complex<float> complex64;
typedef Complex<double> complex128;
struct float16 { uint16 word; };

template <class T, class U> F T bits(U x) { T y; memcpy(&y, &x, sizeof y); return y; }
template <class T> struct Unaligned {
    char bytes[sizeof(T)];
    F operator T() const { return bits<T>(*this); }
    F void operator=(T x) { memcpy(bytes, &x, sizeof x); }
};

// Integers are computed as unsigned ones, since C leaves signed overflow undefined.
template <int bytes> struct Word { typedef uint32 type; };
template <> struct Word<8> { typedef uint64 type; };
#define WORD typename Word<sizeof(T)>::type
template <class T> struct Wrapping { typedef WORD type; };
template <> struct Wrapping<float> { typedef float type; };
template <> struct Wrapping<double> { typedef double type; };
#define WRAPPING (typename Wrapping<T>::type)

template <class T> F T add(T a, T b) { return (T)(WRAPPING a + WRAPPING b); }
template <class T> F T subtract(T a, T b) { return (T)(WRAPPING a - WRAPPING b); }
template <class T> F T multiply(T a, T b) { return (T)(WRAPPING a * WRAPPING b); }
template <class T> F T negative(T a) { return (T)-WRAPPING a; }
template <class T> F T minimum(T a, T b) { return b < a || b != b ? b : a; }
template <class T> F T maximum(T a, T b) { return b > a || b != b ? b : a; }
F uint64 bitwise_count(uint64 a) { return __popcll(a); }

// Division rounds down, as in Python. Dividing an integer by zero gives zero, as in NumPy.
template <class T> F bool traps(T b) { return b == 0 || ((T)-1 < 0 && b == (T)-1); }
template <class T> F T floor_divide(T a, T b) {
    return traps(b) ? multiply(a, b) : (T)(a / b - (a % b != 0 && (a < 0) != (b < 0)));
}
template <class T> F T floor_remainder(T a, T b) {
    T rest = traps(b) ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? (T)(rest + b) : rest;
}
template <class T> F T left_shift(T a, T b) {
    return (WORD)b < 8 * sizeof(T) ? (T)((WORD)a << b) : (T)0;
}
template <class T> F T right_shift(T a, T b) {
    return (T)((WORD)b < 8 * sizeof(T) ? a >> b : a >> (8 * sizeof(T) - 1) >> 1);
}

// These saturate. NaN gives 2**63, which is no valid index.
F int64 to_int64(float x) { return x != x ? 1ULL << 63 : __float2ll_rz(x); }
F int64 to_int64(double x) { return x != x ? 1ULL << 63 : __double2ll_rz(x); }
F uint64 to_uint64(float x) { return x != x ? 1ULL << 63 : __float2ull_rz(x); }
F uint64 to_uint64(double x) { return x != x ? 1ULL << 63 : __double2ull_rz(x); }
F float from_half(float16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.word)); return y; }
F float16 to_half(float x) { float16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.word) : "f"(x)); return y; }
F float16 to_half(double x) { float16 y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y.word) : "d"(x)); return y; }

template <class T> F T atomic_cas(T* p, T expected, T x) {
    return bits<T>(atomicCAS((WORD*)p, bits<WORD>(expected), bits<WORD>(x)));
}
template <class T> F T atomic_exchange(T* p, T x) {
    return bits<T>(atomicExch((WORD*)p, bits<WORD>(x)));
}
template <class T> F T atomic_add(T* p, T x) { return atomicAdd(p, x); }
F int64 atomic_add(int64* p, int64 x) { return atomicAdd((uint64*)p, (uint64)x); }
F float16 atomic_add(float16* p, float16 x) {
    float16 old;
    asm volatile("atom.add.noftz.f16 %0, [%1], %2;" : "=h"(old.word) : "l"(p), "h"(x.word) : "memory");
    return old;
}
template <class T> F T atomic_and(T* p, T x) { return (T)atomicAnd((WORD*)p, (WORD)x); }
template <class T> F T atomic_or(T* p, T x) { return (T)atomicOr((WORD*)p, (WORD)x); }
template <class T> F T atomic_xor(T* p, T x) { return (T)atomicXor((WORD*)p, (WORD)x); }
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

// The lanes of this thread's warp. A block's last warp may not be full.
template <int threads> F int warp_width() {
    return threads % 32 && threadIdx.x / 32 == threads / 32 ? threads % 32 : 32;
}

// Every reduction of a kernel uses the same memory, so that they take a fixed amount.
__shared__ uint64 warp_results[32];

// Combines one value from each of a block's threads, and gives all of them the result.
template <int threads, class T, T combine(T, T)> F T reduce(T x) {
    T* partial = (T*)warp_results;
    const int lane = threadIdx.x % 32, width = warp_width<threads>();
#pragma unroll
    for (int offset = 16; offset; offset /= 2) {
        T other = __shfl_down_sync(~0u >> (32 - width), x, offset);
        if (threads % 32 == 0 || lane + offset < width) x = combine(x, other);
    }
    if (lane == 0) partial[threadIdx.x / 32] = x;
    __syncthreads();
    x = partial[0];
#pragma unroll
    for (int other = 1; other < (threads + 31) / 32; other++) x = combine(x, partial[other]);
    __syncthreads();
    return x;
}

// Gives each of a block's threads the sum of its own value and those of the threads before it.
template <int threads, class T> F T scan(T x) {
    T* partial = (T*)warp_results;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, width = warp_width<threads>();
#pragma unroll
    for (int offset = 1; offset < 32; offset *= 2) {
        T other = __shfl_up_sync(~0u >> (32 - width), x, offset);
        if (lane >= offset) x = add(other, x);
    }
    if (lane == width - 1) partial[warp] = x;
    __syncthreads();
    for (int other = warp - 1; other >= 0; other--) x = add(partial[other], x);
    __syncthreads();
    return x;
}
