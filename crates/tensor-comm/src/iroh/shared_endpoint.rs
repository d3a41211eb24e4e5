//! The endpoints from which the library dials.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, LazyLock, Weak};

use iroh::{Endpoint, EndpointAddr};
use parking_lot::Mutex;

use super::{IrohRelays, Sockets, bind};
use crate::LinkError;
use crate::link::unreachable;

/// An endpoint of the library's own. The links to one server share it, and the last closes it: at
/// once after a goodbye, and after [lingering](Self::linger) if that link broke.
pub struct SharedEndpoint {
    pub endpoint: Endpoint,
    #[cfg(not(target_family = "wasm"))]
    runtime: tokio::runtime::Handle,
}

impl SharedEndpoint {
    pub async fn for_server(
        server: &EndpointAddr,
        relays: IrohRelays,
    ) -> Result<Arc<Self>, LinkError> {
        // The process id keeps a forked child from its parent's endpoints.
        type Shared = HashMap<(EndpointAddr, IrohRelays, u32), Weak<SharedEndpoint>>;
        static SHARED: LazyLock<Mutex<Shared>> = LazyLock::new(Mutex::default);

        let process = if cfg!(unix) { std::process::id() } else { 0 };
        let key = (server.clone(), relays, process);
        if let Some(shared) = SHARED.lock().get(&key).and_then(Weak::upgrade) {
            return Ok(shared);
        }
        // For a server on this machine, no other interface is touched.
        let sockets = match key.1.are_loopback()
            && server.ip_addrs().all(|address| address.ip().is_loopback())
        {
            true if server.ip_addrs().any(SocketAddr::is_ipv6) => {
                Sockets::At(vec![(IpAddr::from(Ipv6Addr::LOCALHOST), 0).into()])
            }
            true => Sockets::At(vec![(Ipv4Addr::LOCALHOST, 0).into()]),
            false => Sockets::Any,
        };
        let endpoint = bind(None, &sockets, &key.1).await.map_err(unreachable)?;
        let shared = Arc::new(Self {
            endpoint,
            #[cfg(not(target_family = "wasm"))]
            runtime: tokio::runtime::Handle::current(),
        });
        let mut all = SHARED.lock();
        all.retain(|_, shared| shared.strong_count() > 0);
        all.insert(key, Arc::downgrade(&shared));
        Ok(shared)
    }

    /// Keeps it for the link that replaces a broken one, with what it has learnt of the network.
    pub fn linger(self: Arc<Self>) {
        #[cfg(not(target_family = "wasm"))]
        self.runtime.clone().spawn(async move {
            tokio::time::sleep(std::time::Duration::from_secs(5)).await;
            drop(self);
        });
    }
}

impl Drop for SharedEndpoint {
    fn drop(&mut self) {
        let endpoint = self.endpoint.clone();
        let close = async move { endpoint.close().await };
        #[cfg(not(target_family = "wasm"))]
        self.runtime.spawn(close);
        #[cfg(target_family = "wasm")]
        wasm_bindgen_futures::spawn_local(close);
    }
}
