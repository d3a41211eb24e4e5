//! The flags that say what a server logs.

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(clap::Args)]
pub struct Log {
    /// The form of the log on standard error
    #[arg(long, value_name = "FORMAT", value_enum, default_value = "text", ignore_case = true)]
    log_format: Format,
    /// The least that is logged
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true, value_parser = level())]
    log_level: Level,
}

fn level() -> impl TypedValueParser<Value = Level> {
    PossibleValuesParser::new(["error", "warn", "info", "debug"]).try_map(|name| name.parse())
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    /// One object on each line
    Json,
}

impl Log {
    pub fn start(&self) {
        let layer = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_ansi(false)
            .with_target(false)
            .log_internal_errors(false);
        let layer = match self.log_format {
            Format::Text => layer.boxed(),
            Format::Json => layer.json().flatten_event(true).boxed(),
        };
        let ours = ["teletensor", "tensor_remote"].map(|target| (target, self.log_level));
        tracing_subscriber::registry().with(layer).with(Targets::new().with_targets(ours)).init();
    }
}
