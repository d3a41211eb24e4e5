//! A forward proxy on loopback, as `HTTPS_PROXY` names one.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use crate::CompanyCa;

/// What a proxy does with a `CONNECT`.
#[derive(Clone, Copy, Debug)]
pub enum ProxyRule {
    /// It grants each.
    Open,
    /// It grants those with this `Proxy-Authorization`, and answers others with 407.
    Password(&'static str),
    /// It answers each with 403.
    Forbidden,
}

/// A proxy that speaks `CONNECT`, and SOCKS5 without a password. Whichever host it is asked for, it
/// connects to that port on loopback, so a name that does not resolve is reached through it alone.
#[derive(Debug)]
pub struct CompanyProxy {
    /// Where it listens.
    pub address: SocketAddr,
    asked: Receiver<String>,
    _runtime: Runtime,
}

impl CompanyProxy {
    /// Starts one at `port`, or at any for 0. With a `ca`, it is itself spoken to over TLS.
    pub fn start(port: u16, rule: ProxyRule, ca: Option<&CompanyCa>) -> Result<Self> {
        let runtime = Runtime::new()?;
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, port)))?;
        let address = listener.local_addr()?;
        let tls = ca.map(|ca| TlsAcceptor::from(Arc::new(ca.server.clone())));
        let (log, asked) = channel();
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let tls = tls.clone();
                let log = log.clone();
                tokio::spawn(async move {
                    socket.set_nodelay(true)?;
                    match tls {
                        Some(tls) => serve(tls.accept(socket).await?, rule, log).await,
                        None => serve(socket, rule, log).await,
                    }
                });
            }
        });
        Ok(Self { address, asked, _runtime: runtime })
    }

    /// Its URL, if it has no TLS.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Each `host:port` that it was asked for since the last call.
    pub fn asked(&self) -> Vec<String> {
        self.asked.try_iter().collect()
    }
}

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

async fn serve(near: impl Stream, rule: ProxyRule, log: Sender<String>) -> Result<()> {
    let mut near = BufReader::new(near);
    if near.fill_buf().await?.first() == Some(&5) {
        return serve_socks(near, log).await;
    }
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(near.read_line(&mut head).await? > 0);
    }
    let target = head.strip_prefix("CONNECT ").and_then(|rest| rest.split(' ').next());
    let target = target.context("it is no CONNECT")?;
    log.send(target.into())?;
    let port: u16 = target.rsplit(':').next().unwrap_or_default().parse()?;
    let far = match rule {
        ProxyRule::Forbidden => Err("403 Forbidden"),
        ProxyRule::Password(it) if !head.contains(&format!("Proxy-Authorization: {it}\r\n")) => {
            Err("407 Proxy Authentication Required")
        }
        _ => TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.or(Err("502 Bad Gateway")),
    };
    let status = far.as_ref().err().unwrap_or(&"200 Connection established");
    // Many proxies answer in HTTP/1.0.
    near.write_all(format!("HTTP/1.0 {status}\r\n\r\n").as_bytes()).await?;
    near.flush().await?;
    carry(near, far.map_err(anyhow::Error::msg)?).await
}

async fn serve_socks(mut near: impl Stream, log: Sender<String>) -> Result<()> {
    // One method is offered, which is to have no password.
    near.read_exact(&mut [0; 3]).await?;
    near.write_all(&[5, 0]).await?;
    let mut request = [0; 5];
    near.read_exact(&mut request).await?;
    ensure!(request[..4] == [5, 1, 0, 3], "it does not ask to connect to a name");
    let mut name = vec![0; request[4].into()];
    near.read_exact(&mut name).await?;
    let port = near.read_u16().await?;
    log.send(format!("{}:{port}", name.escape_ascii()))?;
    let far = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    near.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
    carry(near, far).await
}

async fn carry(mut near: impl Stream, mut far: TcpStream) -> Result<()> {
    far.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut near, &mut far).await?;
    Ok(())
}
