//! The flags that say what a server logs.

use std::io;

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tracing::{Dispatch, Level};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};

use super::output::LogQueue;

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

/// The log of a running server. Dropping it waits for the last lines.
pub struct Started(LogQueue);

impl Log {
    pub fn start(&self) -> io::Result<Started> {
        let direct = Dispatch::new(tracing_subscriber::registry().with(self.layer(io::stderr)));
        let queue = LogQueue::start(move |dropped| {
            tracing::dispatcher::with_default(&direct, || {
                tracing::warn!(
                    dropped,
                    "log lines were dropped, since standard error was not read"
                );
            })
        })?;
        let writer = queue.clone();
        let layer = self.layer(move || writer.clone());
        let ours =
            ["teletensor", "tensor_comm", "tensor_server"].map(|target| (target, self.log_level));
        let subscriber =
            tracing_subscriber::registry().with(layer).with(Targets::new().with_targets(ours));
        // A program around the command may have a subscriber already, which then gets the log.
        let _ = subscriber.try_init();
        // A kernel's panic fails only its op, and the default hook would wait for standard error.
        let default_hook = std::panic::take_hook();
        let caller = std::thread::current().id();
        std::panic::set_hook(Box::new(move |panic| {
            if std::thread::current().id() == caller {
                default_hook(panic);
            } else {
                tracing::error!(cause = panic.to_string(), "a thread has panicked");
            }
        }));
        Ok(Started(queue))
    }

    fn layer(
        &self,
        writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
    ) -> Box<dyn Layer<Registry> + Send + Sync> {
        let layer = tracing_subscriber::fmt::layer()
            .with_writer(writer)
            .with_ansi(false)
            .with_target(false)
            .log_internal_errors(false);
        match self.log_format {
            Format::Text => layer.boxed(),
            Format::Json => layer.json().flatten_event(true).boxed(),
        }
    }
}

impl Started {
    /// Waits, briefly, until the lines so far are written.
    pub fn flush(&self) {
        self.0.wait_until_written();
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.flush();
    }
}
