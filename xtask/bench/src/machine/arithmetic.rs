//! Two threads that do nothing but multiply and add, in registers.
#![allow(unsafe_code, reason = "the instructions are detected at run time")]

use super::best_seconds;

/// Enough sums to hide the instruction's latency.
const SUMS: usize = 12;
const STEPS: usize = 10_000_000;

/// The `f32` operations in a second, on a CPU for which there is a loop.
pub fn peak() -> Option<f64> {
    let (lanes, work) = widest()?;
    let seconds =
        best_seconds(|| std::thread::scope(|scope| (0..2).for_each(|_| drop(scope.spawn(work)))));
    Some(2.0 * 2.0 * (lanes * SUMS) as f64 * STEPS as f64 / seconds)
}

#[cfg(target_arch = "x86_64")]
fn widest() -> Option<(usize, fn())> {
    use std::arch::x86_64::*;
    use std::hint::black_box;

    macro_rules! work {
        ($feature:tt, $splat:ident, $multiply_add:ident) => {{
            #[target_feature(enable = $feature)]
            fn work() {
                let (half, mut sums) = black_box(($splat(0.5), [$splat(0.0); SUMS]));
                for _ in 0..STEPS {
                    for sum in &mut sums {
                        *sum = $multiply_add(*sum, half, half);
                    }
                }
                black_box(sums);
            }
            // SAFETY: it is given out only where the feature is detected.
            is_x86_feature_detected!($feature).then_some((|| unsafe { work() }) as fn())
        }};
    }
    let wide = work!("avx512f", _mm512_set1_ps, _mm512_fmadd_ps).map(|work| (16, work));
    wide.or(work!("fma", _mm256_set1_ps, _mm256_fmadd_ps).map(|work| (8, work)))
}

#[cfg(not(target_arch = "x86_64"))]
fn widest() -> Option<(usize, fn())> {
    None
}
