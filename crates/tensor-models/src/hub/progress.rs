//! Progress on standard error.

use std::fmt::Display;
use std::io::Write;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// A bar for `total` bytes. Where standard error is no terminal, a large job gets one line instead.
pub fn bar(doing: &str, total: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
    let bar =
        ProgressBar::new(total).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    if bar.is_hidden() && total >= 1 << 20 {
        note(format_args!("{doing} ({})", HumanBytes(total)));
    }
    bar.with_message(doing.to_owned()).with_finish(ProgressFinish::AndClear)
}

/// Prints one line. Unlike `eprintln!`, it goes on if the reader has gone.
pub(crate) fn note(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", line.to_string().replace(char::is_control, " "));
}
