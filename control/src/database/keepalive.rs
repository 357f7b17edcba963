//! Ends connections to PostgreSQL that have died without a word.
//!
//! A statement whose answer is lost in a cut or a failover would otherwise wait for ever, with whatever its caller
//! holds. sqlx sets no keepalive and does not give its sockets out, so they are found among this process's own.
#![allow(unsafe_code, reason = "borrows descriptors by their numbers")]

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use rustix::net::sockopt;
use sqlx::postgres::PgConnectOptions;

const PROBE_EVERY: Duration = Duration::from_secs(10);
/// How long the server's machine may leave data and probes unanswered. A slow statement is not affected.
const SILENCE: Duration = Duration::from_secs(30);

/// Covers every connection that this process now has to the server.
pub(super) async fn cover(server: &PgConnectOptions) -> io::Result<()> {
    if server.get_socket().is_some() || server.get_host().starts_with('/') {
        return Ok(());
    }
    let host = server.get_host().trim_matches(['[', ']']);
    let addresses: Vec<SocketAddr> = tokio::net::lookup_host((host, server.get_port())).await?.collect();
    tokio::task::spawn_blocking(move || {
        let numbers = std::fs::read_dir("/proc/self/fd")?.flatten();
        for number in numbers.filter_map(|entry| entry.file_name().to_str()?.parse::<RawFd>().ok()) {
            // SAFETY: its owner may close it meanwhile. These calls then fail, or at worst set a keepalive on
            // another socket: they neither read, write nor close.
            let socket = unsafe { BorrowedFd::borrow_raw(number) };
            let peer = rustix::net::getpeername(socket).ok().flatten();
            if peer.and_then(|peer| peer.try_into().ok()).is_some_and(|peer| addresses.contains(&peer)) {
                let _closed_meanwhile = keep_alive(socket);
            }
        }
        Ok(())
    })
    .await?
}

fn keep_alive(socket: BorrowedFd<'_>) -> rustix::io::Result<()> {
    sockopt::set_tcp_keepidle(socket, PROBE_EVERY)?;
    sockopt::set_tcp_keepintvl(socket, PROBE_EVERY)?;
    sockopt::set_tcp_user_timeout(socket, SILENCE.as_millis() as u32)?;
    sockopt::set_socket_keepalive(socket, true)
}

#[cfg(test)]
mod tests {
    use crate::database::Dialect;
    use crate::testing::Site;

    #[tokio::test]
    async fn the_kernel_watches_each_connection_of_a_pool() {
        const KEEPALIVE_TIMER: &str = "02:";
        let pool = Site::new(Dialect::Postgres).database().await;
        let mut held = Vec::new();
        for _ in 0..3 {
            let mut connection = pool.acquire().await.unwrap();
            let port = sqlx::query_scalar::<_, i32>("SELECT inet_client_port()").fetch_one(&mut *connection);
            let own = format!("0100007F:{:04X}", port.await.unwrap());
            held.push(connection);
            let is_watched = |line: &str| {
                let fields: Vec<&str> = line.split_whitespace().collect();
                fields[1] == own && fields[5].starts_with(KEEPALIVE_TIMER)
            };
            // The table is not of one instant, and shows another timer while data is in flight.
            let seen = (0..100).any(|_| {
                std::thread::sleep(std::time::Duration::from_millis(20));
                std::fs::read_to_string("/proc/net/tcp").unwrap().lines().any(is_watched)
            });
            assert!(seen);
        }
    }
}
