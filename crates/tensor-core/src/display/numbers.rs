//! Numbers as NumPy writes them: with the fewest digits that tell them apart, and lined up.

use crate::{DType, bf16, f16};

pub fn integers(values: &[i64]) -> Vec<String> {
    let width = values.iter().map(|value| value.to_string().len()).max().unwrap_or(0);
    values.iter().map(|value| format!("{value:>width$}")).collect()
}

/// The nearest value of `dtype`.
fn stored(value: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F32 => f64::from(value as f32),
        DType::F16 => f16::from_f64(value).into(),
        DType::BF16 => bf16::from_f64(value).into(),
        _ => value,
    }
}

/// The number with the fewest digits that `dtype` stores as `value`.
fn shortest(value: f64, dtype: DType) -> f64 {
    let rounded = (0..17).filter_map(|digits| format!("{value:.digits$e}").parse().ok());
    rounded.into_iter().find(|&candidate| stored(candidate, dtype) == value).unwrap_or(value)
}

/// From this size, `dtype` is written with an exponent.
fn too_large(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e8,
        DType::F32 => 1e6,
        _ => 1e3,
    }
}

/// A finite number's text before the point and after it, and its exponent.
struct Parts(String, String, i32);

impl Parts {
    fn parse(text: &str) -> Self {
        let (digits, exponent) = text.split_once('e').unwrap_or((text, "0"));
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        Self(whole.into(), fraction.into(), exponent.parse().unwrap_or(0))
    }

    fn exactly(value: f64, scientific: bool, digits: usize) -> Self {
        Self::parse(&if scientific {
            format!("{value:.digits$e}")
        } else {
            format!("{value:.digits$}")
        })
    }

    fn at_most(value: f64, dtype: DType, scientific: bool, digits: usize) -> Self {
        let short = shortest(value, dtype);
        let mut parts =
            Self::parse(&if scientific { format!("{short:e}") } else { short.to_string() });
        if parts.1.len() > digits {
            parts = Self::exactly(value, scientific, digits);
            parts.1.truncate(parts.1.trim_end_matches('0').len());
        }
        parts
    }
}

fn special(value: f64) -> String {
    value.to_string().to_lowercase()
}

/// The one number of a tensor without dimensions.
pub fn scalar(value: f64, dtype: DType) -> String {
    if !value.is_finite() {
        return special(value);
    }
    let limit = if dtype == DType::F64 { 1e16 } else { too_large(dtype) };
    let scientific = value != 0.0 && !(1e-4..limit).contains(&value.abs());
    match Parts::at_most(value, dtype, scientific, usize::MAX) {
        Parts(whole, fraction, _) if !scientific => format!("{whole}.{fraction:0<1}"),
        Parts(whole, fraction, power) if fraction.is_empty() => format!("{whole}e{power:+03}"),
        Parts(whole, fraction, power) => format!("{whole}.{fraction}e{power:+03}"),
    }
}

pub fn floats(values: &[f64], dtype: DType, precision: usize) -> Vec<String> {
    let sizes =
        || values.iter().map(|value| value.abs()).filter(|size| size.is_finite() && *size > 0.0);
    let (least, most) = (sizes().fold(f64::INFINITY, f64::min), sizes().fold(0.0, f64::max));
    let scientific = most >= too_large(dtype)
        || least < stored(1e-4, dtype)
        || stored(most / least, dtype) > 1000.0;

    let split = |&value: &f64| {
        value.is_finite().then(|| Parts::at_most(value, dtype, scientific, precision))
    };
    let parts: Vec<_> = values.iter().map(split).collect();
    let widest = |width: fn(&Parts) -> usize| parts.iter().flatten().map(width).max().unwrap_or(0);
    let (before, after) = (widest(|parts| parts.0.len()), widest(|parts| parts.1.len()));
    let power_width = 1 + widest(|parts| parts.2.unsigned_abs().to_string().len()).max(2);

    let write = |(&value, parts): (&f64, &Option<Parts>)| match parts {
        None => special(value),
        Some(Parts(whole, fraction, _)) if !scientific => {
            format!("{whole:>before$}.{fraction:<after$}")
        }
        Some(_) => {
            let Parts(whole, fraction, power) = Parts::exactly(value, true, after);
            format!("{whole:>before$}.{fraction}e{power:+0power_width$}")
        }
    };
    let words: Vec<String> = values.iter().zip(&parts).map(write).collect();
    let width = words.iter().map(String::len).max().unwrap_or(0);
    words.into_iter().map(|word| format!("{word:>width$}")).collect()
}
