//! What someone meant by a device string that is nearly a server's.

use std::net::{IpAddr, Ipv6Addr};

/// Where `teletensor serve` listens unless it is told otherwise.
const USUAL_PORT: u16 = 3000;
/// After a plain word, a smaller number is more likely a device's index, as in `gpu:0`.
const LOWEST_PORT: u16 = 80;

/// Advice such as `write ws://box:3000` for `box:3000`, if `text` looks like a server's address.
/// It leaves out a user and unknown settings, which may be secrets.
pub fn server_hint(text: &str) -> Option<String> {
    let text = text.trim().trim_matches(['"', '\'']);
    let (base, query) = text.split_once('?').unwrap_or((text, ""));
    let (scheme, rest) = split_scheme(base);
    let rest = rest.rsplit('@').next()?;
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    if authority.len() >= 60 && authority.chars().all(|c| c.is_ascii_alphanumeric()) {
        return Some("write iroh:// before a ticket or an endpoint id".into());
    }

    let is_known = |setting: &&str| setting.starts_with("pin=") || setting.starts_with("device=");
    let settings = query.split('&').filter(is_known).collect::<Vec<_>>().join("&");
    let secure = matches!(scheme, Some("https" | "wss")) || settings.contains("pin=");
    let authority = with_port(&authority.to_ascii_lowercase(), scheme.is_some(), secure)?;
    let scheme = if secure { "wss" } else { "ws" };
    let mut meant = format!("{scheme}://{authority}{}", path.trim_end_matches('/'));
    if !settings.is_empty() {
        meant = format!("{meant}?{settings}");
    }
    if meant.len() > 400 || !meant.chars().all(|c| c.is_ascii_graphic()) {
        return None;
    }
    let otherwise = if secure { "" } else { ", or the wss:// string that the server printed" };
    Some(format!("write {meant}{otherwise}"))
}

/// Splits off a scheme, even one that has lost a colon or a slash.
fn split_scheme(text: &str) -> (Option<&str>, &str) {
    let (word, rest) = text.split_at(text.find([':', '/']).unwrap_or(text.len()));
    let schemes = ["ws", "wss", "iroh", "http", "https", "tcp", "grpc"];
    match schemes.into_iter().find(|scheme| scheme.eq_ignore_ascii_case(word)) {
        Some(scheme) => (Some(scheme), rest.trim_start_matches([':', '/'])),
        None => (None, text),
    }
}

/// `authority` as a device string has it, unless it may well be something other than a host.
fn with_port(authority: &str, had_scheme: bool, secure: bool) -> Option<String> {
    let (host, port) = match authority.rsplit_once(':') {
        _ if authority.parse::<Ipv6Addr>().is_ok() => (format!("[{authority}]"), None),
        Some((host, port)) if !port.ends_with(']') => (host.into(), Some(port.parse().ok()?)),
        _ => (authority.to_owned(), None::<u16>),
    };
    let is_name = host.contains(|c: char| c.is_ascii_alphabetic())
        && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    let is_host = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || (is_name && (had_scheme || host.contains('.') || host == "localhost"))
        || (is_name && port >= Some(LOWEST_PORT) && host != "cpu");
    match port {
        _ if !is_host => None,
        Some(port) => Some(format!("{host}:{port}")),
        // Behind a web server's own port.
        None if had_scheme && secure => Some(host),
        None => Some(format!("{host}:{USUAL_PORT}")),
    }
}
