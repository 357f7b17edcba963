//! The network, in and out. These tests share a home whose guests know one name server and one web server,
//! both of the tests' own, and can reach nothing else.

mod containers;
mod egress;
mod flood;
mod hosting;
mod settings;
mod ssh;
mod workloads;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::thread;

use crate::harness::{Host, Sandbox, text};

/// Every name resolves to this, which stands for the host's loopback.
const GATEWAY: [u8; 4] = [198, 19, 0, 1];

const UNSAVED_MIB: u64 = 16;

const CERTIFICATES: &str = "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
    $new -subj /CN=authority -keyout authority.key -out authority.pem
    $new -subj /CN=sandboxes -keyout site.key -out site.pem -CA authority.pem -CAkey authority.key \
      -addext 'subjectAltName=DNS:*.sandboxes.test' -addext basicConstraints=CA:false";

struct World {
    host: Host,
    /// What the web server serves.
    site: PathBuf,
    web_port: u16,
    /// A port of the host's loopback that guests may reach, for one test to accept on.
    spare: TcpListener,
    /// Another, which takes whatever it is sent and counts it in [`SUNK`].
    sink_port: u16,
    /// And one for UDP.
    datagrams: UdpSocket,
}

static WORLD: LazyLock<World> = LazyLock::new(World::start);
/// One `base` for the tests that neither stop it nor change its policy.
static BASE: LazyLock<Sandbox<'static>> = LazyLock::new(|| WORLD.host.create("base", &[]));
static SUNK: AtomicUsize = AtomicUsize::new(0);
static QUERIES: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn serve(listener: TcpListener, answer: impl Fn(TcpStream) -> Option<()> + Clone + Send + 'static) {
    thread::spawn(move || {
        for stream in listener.incoming() {
            let answer = answer.clone();
            thread::spawn(move || answer(stream.ok()?));
        }
    });
}

impl World {
    fn start() -> Self {
        let host = Host::new("");
        let site = host.folder.join("site");
        std::fs::create_dir(&site).unwrap();
        let ((web, web_port), (spare, spare_port), (_, hosting_port)) = (listen(), listen(), listen());
        let files = site.clone();
        serve(web, move |stream| answer_http(stream, &files));
        let (sink, sink_port) = listen();
        serve(sink, |mut stream| {
            let mut bytes = vec![0; 1 << 16];
            loop {
                SUNK.fetch_add(stream.read(&mut bytes).ok().filter(|&read| read > 0)?, Relaxed);
            }
        });
        let datagrams = UdpSocket::bind("127.0.0.1:0").unwrap();
        let udp_port = datagrams.local_addr().unwrap().port();
        host.configure(&format!(
            r#"ca_file = "authority.pem"
            unsaved_limit = "{UNSAVED_MIB}M"
            [network]
            dns = ["127.0.0.1:{}"]
            open = ["127.0.0.1:{web_port}", "127.0.0.1:{spare_port}", "127.0.0.1:{sink_port}", "127.0.0.1:{hosting_port}",
                "127.0.0.1:{udp_port}"]
            closed = ["0.0.0.0/2", "64.0.0.0/3", "96.0.0.0/4", "112.0.0.0/5", "120.0.0.0/6", "124.0.0.0/7", "126.0.0.0/8", "128.0.0.0/1"]
            [hosting]
            domain = "sandboxes.test"
            listen = "127.0.0.1:{hosting_port}"
            certificate = "site.pem"
            key = "site.key""#,
            name_server(GATEWAY)
        ));
        let world = Self { host, site, web_port, spare, sink_port, datagrams };
        world.sh(&format!("cd home; {CERTIFICATES}"));
        world
    }

    /// Runs a script outside, in the tests' folder.
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let output = self.host.program("bash", &["-euc", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", text(&output.stderr));
        text(&output.stdout)
    }

    /// The web server, as a guest reaches it.
    fn url(&self) -> String {
        format!("http://files.example.test:{}", self.web_port)
    }
}

/// GET and PUT of files.
fn answer_http(stream: TcpStream, site: &Path) -> Option<()> {
    let mut request = BufReader::new(&stream);
    let head: Vec<_> =
        request.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let (method, rest) = head.first()?.split_once(" /")?;
    let path = site.join(rest.split([' ', '?']).next()?);
    if method == "PUT" {
        let mut body =
            vec![0; head.iter().find_map(|line| line.strip_prefix("Content-Length: "))?.parse().ok()?];
        request.read_exact(&mut body).ok()?;
        std::fs::write(&path, body).ok()?;
    }
    let found = std::fs::read(&path).or_else(|_| std::fs::read(path.join("index.html")));
    let (status, body) = found.map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
    let fields = format!("Content-Type: text/html\r\nContent-Length: {}\r\nConnection: close", body.len());
    (&stream).write_all(&[format!("HTTP/1.1 {status}\r\n{fields}\r\n\r\n").into_bytes(), body].concat()).ok()
}

fn answer_dns(query: &[u8], address: [u8; 4]) -> Vec<u8> {
    QUERIES.lock().unwrap().push(query.to_vec());
    let question = &query[12..12 + query[12..].iter().position(|&byte| byte == 0).unwrap() + 5];
    let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4];
    [&query[..2], &[0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0], question, &record, &address].concat()
}

/// How many queries have had this label.
fn queries_for(label: &str) -> usize {
    QUERIES.lock().unwrap().iter().filter(|query| text(query).contains(label)).count()
}

/// Gives every name the same address.
fn name_server(address: [u8; 4]) -> u16 {
    let both = |(tcp, port)| Some((tcp, UdpSocket::bind(("127.0.0.1", port)).ok()?, port));
    let (tcp, udp, port) = std::iter::repeat_with(listen).find_map(both).unwrap();
    serve(tcp, move |mut stream| {
        let mut length = [0; 2];
        stream.read_exact(&mut length).ok()?;
        let mut query = vec![0; u16::from_be_bytes(length).into()];
        stream.read_exact(&mut query).ok()?;
        let reply = answer_dns(&query, address);
        stream.write_all(&[&(reply.len() as u16).to_be_bytes()[..], &reply].concat()).ok()
    });
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, from)) = udp.recv_from(&mut query) {
            udp.send_to(&answer_dns(&query[..length], address), from).unwrap();
        }
    });
    port
}

/// A running `slipway forward`.
struct Forward {
    address: String,
    process: Child,
}

impl Forward {
    fn to(sandbox: &Sandbox, port: u16) -> Self {
        let mut command = sandbox.host.command(&["forward", &sandbox.id, &format!("0:{port}")]);
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let address = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { address, process }
    }
}

impl Drop for Forward {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// The status and the body of a public URL, through curl.
fn visit(url: &str, options: &[&str]) -> (u16, String) {
    let own = [
        "-s",
        "-w",
        "%{http_code}",
        "--noproxy",
        "*",
        "--cacert",
        "home/authority.pem",
        "--connect-to",
        "::127.0.0.1:",
        url,
    ];
    let output = text(&WORLD.host.program("curl", &[&own, options].concat()).output().unwrap().stdout);
    let (body, status) = output.split_at(output.len() - 3);
    (status.parse().unwrap(), body.trim().into())
}
