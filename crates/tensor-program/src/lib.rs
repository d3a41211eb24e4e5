//! What command-line programs on Teletensor share, from the flags that load and sample a language
//! model to opening devices, piped input, output to pipes that may close, and exit codes.

mod devices;
mod flags;
mod model_flags;
mod output;
mod sampling_flags;
mod stdin;
mod traffic;

pub use devices::{connect, open_devices, profiled};
pub use flags::not_negative;
pub use model_flags::ModelFlags;
pub use output::{exit_code, log, print};
pub use sampling_flags::{AnswerFlags, SamplingFlags};
pub use stdin::{has_piped_input, piped_prompt, read_piped};
pub use traffic::Traffic;
