//! Runs a test in a network namespace, where it has names and addresses of its own and no way out.

use tensor_testkit::{clean_command, has_program, skips};

use crate::file_with;

/// A private address of that network's one machine.
pub const LAN: &str = "10.9.0.1";
/// A public one.
pub const CAMPUS: &str = "198.51.100.1";
/// A link-local one.
pub const LINK_LOCAL: &str = "169.254.7.7";
/// A public address to which there is no route.
pub const FAR: &str = "203.0.113.9";

/// Runs the calling test again in such a network, with `variables` as its only proxy settings, and
/// gives true only there. No name resolves but those in `hosts`, which has lines of `/etc/hosts`.
pub fn is_in_own_network(hosts: &str, variables: &[(&str, &str)]) -> bool {
    if std::env::var_os("OWN_NETWORK").is_some() {
        return true;
    }
    if !has_program("unshare") || !has_program("ip") {
        return false;
    }
    let unshare = || {
        let mut command = clean_command("unshare");
        command.args(["--map-root-user", "--net", "--mount"]);
        command
    };
    if !unshare().arg("true").output().unwrap().status.success() {
        return !skips("REQUIRE_TOOLS", "this user may not make namespaces");
    }
    let hosts = file_with(format!("127.0.0.1 localhost\n{hosts}\n"));
    let sources = file_with("hosts: files\n");
    let resolvers = file_with("nameserver 127.0.0.1\n");
    let script = format!(
        "ip link set lo up
        for address in {LAN} {CAMPUS} {LINK_LOCAL}; do ip address add $address/32 dev lo; done
        mount --bind \"$0\" /etc/hosts
        mount --bind \"$1\" /etc/nsswitch.conf
        mount --bind \"$2\" /etc/resolv.conf
        shift 2
        exec \"$@\""
    );
    let mut command = unshare();
    command.args(["sh", "-ec", &script]).args([&hosts, &sources, &resolvers]);
    let test = std::thread::current().name().unwrap().to_owned();
    command.arg(std::env::current_exe().unwrap()).args([&test, "--exact"]);
    for name in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
    let output = command.envs(variables.iter().copied()).env("OWN_NETWORK", "1").output().unwrap();
    let said = [output.stdout, output.stderr].concat();
    let said = String::from_utf8_lossy(&said);
    assert!(said.contains("ok. 1 passed"), "{said}");
    false
}
