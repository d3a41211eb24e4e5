//! The `teletensor` command: hosts this machine's devices, inspects servers, and runs and serves
//! language models.
//!
//! [`run`] is all of it, so that another program can offer the command, with devices of its own:
//!
//! ```no_run
//! use teletensor_cli::DeviceFamily;
//!
//! // `serve --device mine:0` hosts what this opens.
//! let mine = DeviceFamily::new("mine", |_request| Ok(teletensor::Device::cpu()));
//! let exit_code = teletensor_cli::run(std::env::args_os(), &[mine]);
//! ```

mod admin;
mod api;
mod chat;
mod client;
mod command;
mod config;
mod device_family;
mod devices;
mod doctor;
mod loader;
mod output;
mod serve;
mod status;
mod store;
mod table;
mod units;

pub use command::run;
pub use device_family::{Accelerator, DeviceFamily, DeviceRequest};
