//! What Teletensor's tests and benchmarks share: the conformance suite, and server processes.

#[cfg(feature = "relay")]
mod company_ca;
#[cfg(feature = "relay")]
mod company_proxy;
pub mod conformance;
#[cfg(feature = "harness")]
mod middlebox;
#[cfg(feature = "models")]
mod model;
#[cfg(feature = "harness")]
mod process;
#[cfg(feature = "harness")]
mod proxy;
mod recorder;
#[cfg(feature = "relay")]
mod relay;
#[cfg(feature = "harness")]
mod server;
#[cfg(feature = "harness")]
mod skip;

#[cfg(feature = "relay")]
pub use company_ca::CompanyCa;
#[cfg(feature = "relay")]
pub use company_proxy::{CompanyProxy, ProxyRule};
#[cfg(feature = "harness")]
pub use middlebox::{LinkFault, Middlebox};
#[cfg(feature = "models")]
pub use model::hub_model;
#[cfg(feature = "harness")]
pub use process::{built, clean_command, error_line, eventually, status_field};
#[cfg(feature = "harness")]
pub use proxy::DelayProxy;
pub use recorder::Recorder;
#[cfg(feature = "relay")]
pub use relay::{Relay, relay_url};
#[cfg(feature = "harness")]
pub use server::{Server, Transport};
#[cfg(feature = "harness")]
pub use skip::{has_gpu, has_program, skips};
