//! Parsers for the values of flags.

/// Parses a flag's number, which must not be negative.
pub fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|value| (0.0..=1e6).contains(value))
        .ok_or("give a number from 0 up, such as 0.7")
}
