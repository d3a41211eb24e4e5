//! Programs that follow the manual of release 0.1.0 still compile against the facade, and run.
//!
//! The lines between `// From` and `// End` are that release's, as is all of `custom_backend.rs`.
//! They are its users' code, so a change to them needs an upgrade step in the changelog.

mod abacus;
mod custom_backend;
mod servers;
mod tensors;

use teletensor::Device;
use tensor_testkit::{Server, Transport};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn served() -> (Server, Device) {
    let server = Server::start(Transport::Ws, &[]);
    let device = server.connect();
    (server, device)
}
