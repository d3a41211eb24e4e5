//! Sizes and times, as people write them.

use std::time::Duration;

/// Bytes, from `8GiB`, `8 GB`, `1.5T` or a bare number.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let size = text.trim().replace('_', "").parse::<bytesize::ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| "give a size, such as 8GiB, \"8 GB\" or 512MiB")
}

/// A time, from `90s`, `5 min`, `1h 30m` or a bare number of seconds.
pub fn time(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    // Left as it is, `5M` would be five months.
    let time = seconds.or_else(|| humantime::parse_duration(&text.trim().to_lowercase()).ok());
    time.ok_or("give a time, such as 90s, 5min or 1h")
}
