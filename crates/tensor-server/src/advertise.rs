//! The address under which a server tells clients to reach it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use crate::TlsCertificate;

/// How the names begin of interfaces for containers, virtual machines and tunnels, on Linux, macOS
/// and Windows.
const VIRTUAL_INTERFACES: [&str; 11] = [
    "docker",
    "br-",
    "virbr",
    "cni",
    "podman",
    "bridge",
    "utun",
    "vmnet",
    "vEthernet",
    "VMware",
    "VirtualBox",
];

/// Whether other machines may reach a listener on `address`, a host and a port. One that does not
/// resolve counts as loopback, since nothing will listen on it.
pub fn is_beyond_loopback(address: &str) -> bool {
    address
        .to_socket_addrs()
        .is_ok_and(|mut all| all.any(|it| !it.ip().to_canonical().is_loopback()))
}

/// The address to give for a listener. One on every interface is named by a real address of this machine.
pub fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        let loopback =
            if address.is_ipv6() { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() };
        address.set_ip(outward_address(address.is_ipv6()).unwrap_or(loopback));
    }
    address
}

/// The device string for a listener.
pub fn websocket_string(address: SocketAddr, certificate: Option<&TlsCertificate>) -> String {
    let address = reachable(address);
    match certificate {
        Some(certificate) => format!("wss://{address}?pin={}", certificate.pin()),
        None => format!("ws://{address}"),
    }
}

/// The address that another machine most likely reaches this one by.
fn outward_address(ipv6: bool) -> Option<IpAddr> {
    let is_virtual = |name: &str| VIRTUAL_INTERFACES.iter().any(|start| name.starts_with(start));
    let usable = |it: &if_addrs::Interface| {
        // An IPv6 socket takes IPv4 too, except on Windows.
        let is_served = it.ip().is_ipv6() == ipv6 || (ipv6 && !cfg!(windows));
        !it.is_loopback() && !it.is_link_local() && is_served
    };
    let interfaces = if_addrs::get_if_addrs().ok()?.into_iter().filter(usable);
    interfaces
        .min_by_key(|it| (!it.is_oper_up(), is_virtual(&it.name), it.ip().is_ipv6() != ipv6))
        .map(|it| it.ip())
}
