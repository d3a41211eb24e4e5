//! What Teletensor's tests and benchmarks share: the conformance suite, and server processes.

#[cfg(feature = "relay")]
mod company_ca;
#[cfg(feature = "relay")]
mod company_proxy;
pub mod conformance;
mod middlebox;
#[cfg(feature = "models")]
mod model;
mod process;
mod proxy;
mod recorder;
#[cfg(feature = "relay")]
mod relay;
mod server;
mod skip;

#[cfg(feature = "relay")]
pub use company_ca::CompanyCa;
#[cfg(feature = "relay")]
pub use company_proxy::{CompanyProxy, ProxyRule};
pub use middlebox::{LinkFault, Middlebox};
#[cfg(feature = "models")]
pub use model::hub_model;
pub use process::{built, clean_command, error_line, eventually, status_field};
pub use proxy::DelayProxy;
pub use recorder::Recorder;
#[cfg(feature = "relay")]
pub use relay::{Relay, relay_url};
pub use server::{Server, Transport};
pub use skip::{has_gpu, has_program, skips};
