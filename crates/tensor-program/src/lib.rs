//! What command-line programs on Teletensor share, whatever they compute: opening the devices that
//! their flags name, piped input, output to pipes that may close, and exit codes.

mod devices;
mod flags;
mod output;
mod stdin;
mod traffic;

pub use devices::{connect, profiled};
pub use flags::not_negative;
pub use output::{exit_code, log, print};
pub use stdin::piped_prompt;
pub use traffic::Traffic;
