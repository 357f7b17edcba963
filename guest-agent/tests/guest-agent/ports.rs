use slipway_guest_agent::protocol::FailureKind;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket};

use crate::{Random, Served};

#[tokio::test]
async fn a_port_carries_bytes_and_half_closes_both_ways() {
    let served = Served::new();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, bytes) = (listener.local_addr().unwrap().port(), Random(3).bytes(3 << 20));
    let server = async {
        let (mut peer, _) = listener.accept().await.unwrap();
        peer.write_all(b"hello").await.unwrap();
        let mut heard = Vec::new();
        peer.read_to_end(&mut heard).await.unwrap();
        peer.write_all(&heard).await.unwrap();
    };
    let client = async {
        let mut stream = served.agent().await.connect(port, true).await.unwrap();
        stream.write_all(&bytes).await.unwrap();
        stream.shutdown().await.unwrap();
        let mut heard = Vec::new();
        stream.read_to_end(&mut heard).await.unwrap();
        heard
    };
    assert!(tokio::join!(server, client).1 == [b"hello", &bytes[..]].concat());
}

#[tokio::test]
async fn a_port_with_no_listener_is_refused() {
    let served = Served::new();
    let bound = TcpSocket::new_v4().unwrap();
    bound.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let refusal = served.agent().await.connect(bound.local_addr().unwrap().port(), true).await.unwrap_err();
    assert_eq!(refusal.kind(), Some(FailureKind::ConnectionRefused));
}
