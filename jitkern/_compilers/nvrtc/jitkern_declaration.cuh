// Included before every CUDA C++ kernel: the type of a tensor map argument, and the means to check
// a kernel's parameters against its declaration.
#pragma once

namespace jitkern {

// Take one as `const __grid_constant__ jitkern::TensorMap`.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

// Types of one kind are interchangeable, as `long` and `long long` are.
template <int Bytes, bool Signed> struct Integer;
template <class X> struct Kind { using type = X; };
template <> struct Kind<char> { using type = Integer<1, true>; };
template <> struct Kind<signed char> { using type = Integer<1, true>; };
template <> struct Kind<long> { using type = Integer<8, true>; };
template <> struct Kind<long long> { using type = Integer<8, true>; };
template <> struct Kind<unsigned long> { using type = Integer<8, false>; };
template <> struct Kind<unsigned long long> { using type = Integer<8, false>; };
template <class X> struct Kind<const X> : Kind<X> {};
template <class X> struct Kind<volatile X> : Kind<X> {};
template <class X> struct Kind<const volatile X> : Kind<X> {};
template <class X> struct Kind<X*> { using type = typename Kind<X>::type*; };
template <class X> struct Kind<X* __restrict__> : Kind<X*> {};

template <class A, class B> constexpr bool same = false;
template <class X> constexpr bool same<X, X> = true;

// `float2*`, `__half2*` and their like take an array of their elements.
template <class Vector, class Element, class = void> constexpr bool holds = false;
template <class Vector, class Element>
constexpr bool holds<Vector, Element, decltype(void(&Vector::x))> =
    same<typename Kind<decltype(Vector::x)>::type, Element>;

template <class Taken, class Declared> constexpr bool takes = same<Taken, Declared>;
template <class Y, class X>
constexpr bool takes<Y*, X*> = same<Y, X> || same<Y, void> || holds<Y, X>;

template <int Index, class... Xs> struct At { using type = void; };
template <class X, class... Xs> struct At<0, X, Xs...> : Kind<X> {};
template <int Index, class X, class... Xs> struct At<Index, X, Xs...> : At<Index - 1, Xs...> {};

template <class Function> struct Signature;
template <class... Xs> struct Signature<void(Xs...)> {
  static constexpr int count = sizeof...(Xs);
  template <int Index, class Declared>
  static constexpr bool accepts =
      takes<typename At<Index, Xs...>::type, typename Kind<Declared>::type>;
};

}  // namespace jitkern
