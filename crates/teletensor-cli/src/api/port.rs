//! The listener, until `tensor-server` exports its own.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use teletensor::TlsCertificate;
use tokio::net::{TcpListener, TcpStream};

pub async fn listen(address: &str) -> anyhow::Result<(SocketAddr, TcpListener)> {
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
    Ok((listener.local_addr()?, listener))
}

pub fn reachable(address: SocketAddr) -> SocketAddr {
    address
}

pub async fn accept(socket: TcpStream, certificate: Option<TlsCertificate>) -> Option<TcpStream> {
    certificate.is_none().then_some(socket)
}

pub struct Origins(Vec<String>);

impl Origins {
    pub fn new(allowed: &[String]) -> Self {
        Self(allowed.into())
    }

    pub fn allows(&self, origin: &str) -> bool {
        self.0.iter().any(|it| it == origin)
    }
}

pub enum Stage {
    Opened,
    Requested,
}

pub struct PendingConnections;
pub struct PendingSlot;

impl PendingConnections {
    pub fn new(_: usize) -> Arc<Self> {
        Arc::new(Self)
    }

    pub async fn enter(&self) -> PendingSlot {
        PendingSlot
    }

    pub async fn shed(&self) {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
}

impl PendingSlot {
    pub async fn unless_evicted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        Some(work.await)
    }

    pub fn reach(&self, _: Stage) {}

    pub fn release(&self) {}
}
