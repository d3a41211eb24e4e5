//! Which proxy the environment names for a host.

use std::fmt::Display;

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use crate::LinkError;

/// In the order in which they count, lower case first as in curl. TLS skips the first two. A stream
/// without TLS is a tunnel as well, so the proxy for HTTPS serves it if there is none for HTTP.
const VARIABLES: [&str; 6] =
    ["http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"];

/// Gives a variable's value.
type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A proxy. Nothing shows its user or password.
pub struct Proxy {
    pub(super) settings: Intercept,
    pub(super) variable: &'static str,
}

impl Proxy {
    /// Whether the environment names a proxy, for whichever host.
    #[cfg(feature = "iroh")]
    pub fn is_named(secure: bool) -> bool {
        named(secure, &process_variable).is_some()
    }

    /// The proxy for `host`, if it has one, or what is wrong with its URL.
    pub(super) fn for_host(host: &str, secure: bool) -> Option<Result<Self, LinkError>> {
        Self::from_environment(host, secure, &process_variable)
    }

    fn from_environment(
        host: &str,
        secure: bool,
        environment: Environment,
    ) -> Option<Result<Self, LinkError>> {
        let (variable, url) = named(secure, environment)?;
        let (_, exempt) = first_set(&["no_proxy", "NO_PROXY"], environment).unwrap_or_default();
        let name = host.trim_end_matches('.');
        // The matcher takes `*` for every name, but for no address.
        if exempt == "*" || name == "localhost" || name.ends_with(".localhost") {
            return None;
        }
        let target: Uri = format!("https://{name}").parse().ok()?;
        let matcher = Matcher::builder().all(&url);
        // Of a password with an `@` or a `/`, the matcher would take a part for the host.
        let after_password = url.rsplit_once('@').map(|(_, host)| host.trim_end_matches('/'));
        let is_sound = |proxy: &Uri| {
            after_password.is_none_or(|host| proxy.authority().is_some_and(|it| it == host))
                && matches!(proxy.scheme_str(), Some("http" | "https" | "socks5" | "socks5h"))
        };
        if !matcher.build().intercept(&target).is_some_and(|it| is_sound(it.uri())) {
            return Some(Err(LinkError::Blocked {
                cause: format!("{variable} is not the URL of an HTTP, HTTPS or SOCKS5 proxy"),
                remedy: "write http://HOST:PORT, with any USER:PASSWORD@ percent-encoded".into(),
            }));
        }
        let settings = Matcher::builder().all(url).no(exempt).build().intercept(&target)?;
        Some(Ok(Self { settings, variable }))
    }

    pub(super) fn scheme(&self) -> &str {
        self.settings.uri().scheme_str().unwrap_or_default()
    }

    pub(super) fn host(&self) -> &str {
        self.settings.uri().host().unwrap_or_default()
    }

    pub(super) fn port(&self) -> u16 {
        self.settings.uri().port_u16().unwrap_or(match self.scheme() {
            "http" => 80,
            "https" => 443,
            _ => 1080,
        })
    }

    /// `host:port`.
    pub(super) fn authority(&self) -> String {
        format!("{}:{}", self.host(), self.port())
    }

    /// The error for what this proxy did, such as "refused the link".
    pub(super) fn failed(&self, what: impl Display, remedy: impl Into<String>) -> LinkError {
        LinkError::Blocked {
            cause: format!("the proxy {} in {} {what}", self.authority(), self.variable),
            remedy: remedy.into(),
        }
    }
}

fn process_variable(name: &str) -> Option<String> {
    // Under CGI, a request's `Proxy` header becomes this variable.
    if name == "HTTP_PROXY" && std::env::var_os("REQUEST_METHOD").is_some() {
        return None;
    }
    std::env::var(name).ok()
}

/// The variable that names the proxy, and its value.
fn named(secure: bool, environment: Environment) -> Option<(&'static str, String)> {
    first_set(if secure { &VARIABLES[2..] } else { &VARIABLES }, environment)
}

fn first_set(names: &[&'static str], environment: Environment) -> Option<(&'static str, String)> {
    names.iter().find_map(|name| {
        let value = environment(name)?.trim().to_owned();
        (!value.is_empty()).then_some((*name, value))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The proxy's `host:port`, its error, or `direct`. `variables` is `NAME=VALUE;NAME=VALUE`.
    fn chosen(host: &str, secure: bool, variables: &str) -> String {
        let environment = |name: &str| {
            let mut pairs = variables.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(set, _)| *set == name).map(|(_, value)| value.to_owned())
        };
        match Proxy::from_environment(host, secure, &environment) {
            Some(Ok(proxy)) => proxy.authority(),
            Some(Err(error)) => error.to_string(),
            None => "direct".into(),
        }
    }

    #[test]
    fn the_most_particular_variable_names_the_proxy() {
        for (variables, plain, secure) in [
            ("", "direct", "direct"),
            ("HTTPS_PROXY=http://a:1", "a:1", "a:1"),
            ("HTTP_PROXY=a:1", "a:1", "direct"),
            ("http_proxy=http://a;https_proxy=https://b/;ALL_PROXY=c:3", "a:80", "b:443"),
            ("https_proxy=a:1;HTTPS_PROXY=b:2", "a:1", "a:1"),
            ("https_proxy=;HTTPS_PROXY= http://me:p%40ss@b:2/\r\n", "b:2", "b:2"),
            ("all_proxy=socks5h://[::1]", "[::1]:1080", "[::1]:1080"),
        ] {
            assert_eq!(chosen("box", false, variables), plain, "{variables}");
            assert_eq!(chosen("box", true, variables), secure, "{variables}");
        }
    }

    #[test]
    fn no_proxy_exempts_names_domains_addresses_and_networks() {
        let listed = "ALL_PROXY=a:1;no_proxy=box, .lab.test,192.0.2.0/24,2001:db8::1";
        for host in ["box", "box.", "gpu.lab.test", "192.0.2.7", "[2001:db8::1]", "localhost"] {
            assert_eq!(chosen(host, true, listed), "direct", "{host}");
        }
        for host in ["inbox", "collab.test", "198.51.100.7", "[2001:db8::2]"] {
            assert_eq!(chosen(host, true, listed), "a:1", "{host}");
            assert_eq!(chosen(host, true, "ALL_PROXY=a:1;NO_PROXY=*"), "direct", "{host}");
        }
    }

    #[test]
    fn a_malformed_url_is_named_by_its_variable_and_never_shown() {
        for url in [
            "http://me:hush@hush@a:1",
            "http://hush:12/hush@a:1",
            "http://me:hush#hush@a:1",
            "http://me:hush hush@a:1",
            "ftp://me:hush@a:1",
            "socks4://a:1",
        ] {
            let error = chosen("box", true, &format!("HTTPS_PROXY={url}"));
            assert!(error.starts_with("HTTPS_PROXY is not") && !error.contains("hush"), "{error}");
        }
    }
}
