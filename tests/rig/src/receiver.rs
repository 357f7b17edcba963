//! A webhook's server, on loopback, in the clear or with TLS.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

#[derive(Clone, Debug)]
pub struct Heard {
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
    pub body: String,
    pub answered: u16,
}

pub struct Receiver {
    pub port: u16,
    /// What it answers.
    pub status: AtomicU16,
    heard: Mutex<Vec<Heard>>,
    news: Condvar,
}

impl Receiver {
    pub fn start(status: u16) -> Arc<Self> {
        Self::listen(status, None)
    }

    /// Also gives its certificate, in PEM, which is for `localhost` and signed by itself.
    pub fn start_tls(status: u16) -> (Arc<Self>, String) {
        let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![made.cert.der().clone()], key);
        (Self::listen(status, Some(Arc::new(tls.unwrap()))), made.cert.pem())
    }

    fn listen(status: u16, tls: Option<Arc<ServerConfig>>) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let receiver =
            Arc::new(Self { port, status: status.into(), heard: Mutex::default(), news: Condvar::new() });
        let serving = receiver.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                match &tls {
                    Some(tls) => {
                        serving.answer(StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), stream))
                    }
                    None => serving.answer(stream),
                };
            }
        });
        receiver
    }

    fn answer(&self, stream: impl Read + Write) -> Option<()> {
        let mut stream = BufReader::new(stream);
        let lines = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let header =
            |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        let headers: HashMap<_, _> = lines.filter_map(header).collect();
        let (mut body, answered) = (String::new(), self.status.load(Ordering::SeqCst));
        stream.by_ref().take(headers.get("content-length")?.parse().ok()?).read_to_string(&mut body).ok()?;
        self.heard.lock().push(Heard { headers, body, answered });
        self.news.notify_all();
        let reply = format!("HTTP/1.1 {answered} X\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        stream.get_mut().write_all(reply.as_bytes()).and_then(|()| stream.get_mut().flush()).ok()
    }

    pub fn heard(&self) -> Vec<Heard> {
        self.heard.lock().clone()
    }

    /// The first delivery of `event` that got this answer.
    #[track_caller]
    pub fn wait_for(&self, event: &str, answered: u16) -> Heard {
        let (deadline, mut heard) = (Instant::now() + Duration::from_secs(180), self.heard.lock());
        loop {
            let wanted =
                |heard: &&Heard| heard.headers["x-ascii-event"] == event && heard.answered == answered;
            if let Some(found) = heard.iter().find(wanted) {
                return found.clone();
            }
            assert!(
                !self.news.wait_until(&mut heard, deadline).timed_out(),
                "{event} was not answered {answered}"
            );
        }
    }
}
