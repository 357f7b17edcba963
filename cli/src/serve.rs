//! `serve`: the daemon. Without hardware virtualization this process keeps the home and the API's port, and
//! runs the same daemon inside an emulated host.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use slipway_control::home::{read_if_present, write_private};
use slipway_control::{Config, Control, Hypervisor, describe};
use slipway_emulated_host::{self as emulated, EmulatedHost, Share, Virtualization};
use tokio::net::TcpListener;

use crate::local::{self, Address, Claim, News};
use crate::output::Progress;
use crate::terminal::Signals;
use crate::visitors::Visitors;
use crate::{Error, Result, log, service};

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// Where the API listens [default: a loopback port that the home keeps]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// Leave the caller's session, and report to it on standard output
    #[arg(long, hide = true)]
    detached: bool,
    /// In an emulated host: where the outer process listens for public URLs
    #[arg(long, hide = true)]
    visitors: Option<SocketAddr>,
}

/// Tells whoever started the daemon how the start is going.
#[derive(Clone)]
struct Reporter {
    detached: bool,
    progress: Arc<Mutex<Progress>>,
}

impl Reporter {
    fn tell(&self, news: News) {
        if self.detached {
            // Whoever started it may have gone.
            let _ =
                writeln!(std::io::stdout(), "{}", serde_json::to_string(&news).expect("it is plain data"));
            return;
        }
        let mut progress = self.progress.lock().expect("showing progress does not panic");
        match news {
            News::Notice(text) => log::notice(&text),
            News::Progress { message, .. } if log::is_json() => log::notice(&message),
            News::Progress { message, percent } => progress.show(&message, percent),
            News::Ready(address) => {
                *progress = Progress::default();
                log::notice(&format!("listening on {}", address.url));
                if let Err(error) = service::say_ready() {
                    tracing::error!("telling systemd that the daemon is ready: {error}");
                }
            }
            News::Failed(why) if log::is_json() => tracing::error!("{why}"),
            News::Failed(_) => {}
        }
    }
}

impl Serve {
    pub(crate) async fn run(self) -> Result<()> {
        let reporter = Reporter { detached: self.detached, progress: Arc::default() };
        self.serve(&reporter).await.inspect_err(|error| reporter.tell(News::Failed(describe(error))))
    }

    async fn serve(&self, reporter: &Reporter) -> Result<()> {
        prepare_process(self.detached)?;
        let mut config = Config::from_environment()?;
        if let Some(outer) = self.visitors.filter(|_| emulated::is_inside()) {
            // The daemon whose outer half was killed may still hold the ports.
            let _turn = config.home.lock("inside.lock")?;
            let listener = bind((Ipv4Addr::LOCALHOST, 0).into()).await?;
            let visitors = Visitors::inside(&mut config, outer).await?;
            return here(config, listener, visitors, None, reporter).await;
        }
        config.hypervisor = choose(config.hypervisor, reporter)?;
        refuse_unreachable_guests(&config).await?;
        // Bad settings are refused before an emulated host is booted for them.
        config.open_bucket()?;
        config.check_database()?;
        config.home.create()?;
        let claim = Claim::take(&config.home).await?;
        let listener = listen(&config, self.listen.or(config.settings.listen), reporter).await?;
        let public = match config.settings.hosting.listen {
            Some(address) => bind(address).await?,
            None => bind_kept_port(&config, "hosting-port", reporter).await?,
        };
        let visitors = Visitors::new(&mut config, public)?;
        config.key_warning().into_iter().for_each(|warning| reporter.tell(News::Notice(warning)));
        match config.hypervisor {
            Hypervisor::Emulated => inside(config, listener, visitors, &claim, reporter).await,
            _ => here(config, listener, visitors, Some(&claim), reporter).await,
        }
    }
}

fn prepare_process(detached: bool) -> Result<()> {
    if detached {
        // It fails only in a process that leads a group already, which no terminal's Ctrl-C reaches either.
        let _ = rustix::process::setsid();
    }
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })
        .map_err(|errno| Error::io("raising the limit on open files")(errno.into()))?;
    log::begin()
}

fn choose(asked: Hypervisor, reporter: &Reporter) -> Result<Hypervisor> {
    match (asked, emulated::virtualization()) {
        (Hypervisor::Auto, Virtualization::Hardware) => Ok(Hypervisor::Kvm),
        (Hypervisor::Auto, lacking) => {
            reporter.tell(News::Notice(format!(
                "{lacking}, so sandboxes run in an emulated host, about 15 times slower"
            )));
            Ok(Hypervisor::Emulated)
        }
        (Hypervisor::Kvm, lacking) if !matches!(lacking, Virtualization::Hardware) => Err(Error::Daemon(
            format!("SLIPWAY_HYPERVISOR is kvm, but {lacking}: unset it to use an emulated host"),
        )),
        (asked, _) => Ok(asked),
    }
}

/// A daemon on the other side of the emulated host from running guests would take them for lost.
async fn refuse_unreachable_guests(config: &Config) -> Result<()> {
    let theirs = match (config.hypervisor, EmulatedHost::attach(config.home.path()).await?) {
        (Hypervisor::Emulated, None) if local::has_native_machines(&config.home) => Hypervisor::Kvm,
        (Hypervisor::Kvm | Hypervisor::None, Some(_)) if local::has_machines(&config.home) => {
            Hypervisor::Emulated
        }
        _ => return Ok(()),
    };
    let name = theirs.name();
    Err(Error::Daemon(format!(
        "this home's sandboxes still run on the hypervisor {name}: first run `SLIPWAY_HYPERVISOR={name} slipway daemon stop`"
    )))
}

pub(crate) async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.map_err(Error::io(format!("listening on {address}")))
}

async fn listen(config: &Config, asked: Option<SocketAddr>, reporter: &Reporter) -> Result<TcpListener> {
    if let Some(tls) = slipway_api::hosting::api_acceptor(config)? {
        let missing = || Error::Daemon("[api] has a certificate, so set listen to where it is served".into());
        let public = bind(asked.ok_or_else(missing)?).await?;
        let local = bind_kept_port(config, "port", reporter).await?;
        reporter.tell(News::Notice(format!("serving the API with TLS on {}", address_of(&public)?)));
        tokio::spawn(end_tls(public, tls, address_of(&local)?));
        return Ok(local);
    }
    if let Some(address) = asked {
        if !address.ip().is_loopback() && !config.settings.insecure_http {
            return Err(Error::Daemon(format!(
                "on {address}, tokens would cross the network in the clear: give [api] a certificate and a key in \
                 config.toml, or set insecure_http = true there"
            )));
        }
        return bind(address).await;
    }
    bind_kept_port(config, "port", reporter).await
}

/// Passes TLS connections on to the plain port, which the local CLI uses and an emulated host is behind.
async fn end_tls(public: TcpListener, tls: slipway_api::hosting::TlsAcceptor, plain: SocketAddr) {
    const BUFFER: usize = 64 << 10;
    let visit = move |mut client, _| async move {
        if let Ok(mut daemon) = tokio::net::TcpStream::connect(plain).await {
            let _ = daemon.set_nodelay(true);
            let _ = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut daemon, BUFFER, BUFFER).await;
        }
    };
    slipway_api::hosting::accept(public, tls, visit).await;
}

/// The loopback port that the home's file `name` holds, or else a free one, which it then holds.
async fn bind_kept_port(config: &Config, name: &str, reporter: &Reporter) -> Result<TcpListener> {
    let file = config.home.path().join(name);
    if let Some(port) = read_if_present(&file)?.and_then(|text| text.trim().parse().ok()) {
        match bind((Ipv4Addr::LOCALHOST, port).into()).await {
            Ok(listener) => return Ok(listener),
            Err(error) => reporter.tell(News::Notice(format!("{}: taking another port", describe(&error)))),
        }
    }
    let listener = bind((Ipv4Addr::LOCALHOST, 0).into()).await?;
    write_private(&file, address_of(&listener)?.port().to_string().as_bytes())?;
    Ok(listener)
}

fn address_of(listener: &TcpListener) -> Result<SocketAddr> {
    let mut address = listener.local_addr().map_err(Error::io("reading the API's address"))?;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    Ok(address)
}

/// Says that the daemon is ready, and keeps saying so on the home's socket.
async fn announce(
    socket: SocketAddr,
    inside: Option<String>,
    claim: Option<&Claim>,
    reporter: &Reporter,
) -> Error {
    let address = Address {
        url: format!("http://{socket}{}", slipway_api::BASE_PATH),
        pid: std::process::id(),
        inside,
    };
    reporter.tell(News::Ready(address.clone()));
    match claim {
        Some(claim) => claim.announce(&address).await,
        None => std::future::pending().await,
    }
}

async fn here(
    config: Config,
    listener: TcpListener,
    visitors: Visitors,
    claim: Option<&Claim>,
    reporter: &Reporter,
) -> Result<()> {
    let (socket, mut signals) = (address_of(&listener)?, Signals::new()?);
    let control = Control::open(config).await?;
    let outcome = tokio::select! {
        outcome = slipway_api::serve(control.clone(), listener) => outcome.map_err(Error::io("serving the API")),
        error = announce(socket, None, claim, reporter) => Err(error),
        () = visitors.serve(control.clone()) => Ok(()),
        _ = signals.next() => Ok(()),
    };
    control.close().await;
    if let running @ 1.. = control.status()?.running {
        log::notice(&format!("{running} sandboxes run on, and are saved again once a daemon is back"));
    }
    outcome
}

async fn inside(
    config: Config,
    listener: TcpListener,
    visitors: Visitors,
    claim: &Claim,
    reporter: &Reporter,
) -> Result<()> {
    let socket = address_of(&listener)?;
    let host = start_emulated_host(&config, reporter.clone()).await?;
    let outcome = relay(&config, &host, listener, visitors, async |url| {
        announce(socket, Some(url), Some(claim), reporter).await
    })
    .await;
    // Running guests outlive the daemon, and so must the machine that they run on.
    if !local::has_machines(&config.home) {
        host.stop().await?;
    }
    outcome
}

async fn start_emulated_host(config: &Config, reporter: Reporter) -> Result<EmulatedHost> {
    let mut machine = emulated::Config::new(config.home.path());
    machine.memory = config.settings.emulated_memory;
    if let Some(folder) = Some(Path::new(&config.bucket)).filter(|path| path.is_absolute()) {
        std::fs::create_dir_all(folder).map_err(Error::io(format!("creating {}", folder.display())))?;
        machine.shares.push(Share::Folder(folder.into()));
    }
    if !config.key_file.starts_with(config.home.path()) {
        if !config.key_file.exists() {
            // It could not be made from inside.
            config.master_key().await?;
        }
        machine.shares.push(Share::Copy(config.key_file.clone()));
    }
    let files = config.database.iter().flat_map(|url| url.files()).chain(config.settings.ca_file.clone());
    machine.shares.extend(files.filter(|file| !file.starts_with(config.home.path())).map(Share::Copy));
    let progress = slipway_images::Progress::new(move |step: slipway_images::Step| {
        reporter.tell(News::Progress {
            message: format!("{}: {}", step.what, step.doing),
            percent: step.percent,
        });
    });
    let host = EmulatedHost::start(machine, &config.editions().current()?, progress).await?;
    for server in config.loopback_servers() {
        host.relay_inward(server).await?;
    }
    Ok(host)
}

/// Runs the daemon in the emulated host, with its port, log and signals brought out here.
async fn relay(
    config: &Config,
    host: &EmulatedHost,
    listener: TcpListener,
    visitors: Visitors,
    announce: impl AsyncFnOnce(String) -> Error,
) -> Result<()> {
    let program = std::env::current_exe().map_err(Error::io("finding this program"))?;
    let command = emulated::Command::new(program)
        .args(["serve", "--detached", "--visitors", &visitors.address.to_string()])
        .envs(config.environment());
    let emulated::Child { stdout: news, stderr: mut log, process: mut daemon, .. } =
        host.spawn(&command).await?;
    let log = tokio::spawn(async move { tokio::io::copy(&mut log, &mut tokio::io::stderr()).await });
    let inner = local::until_ready(news, drop).await?;
    let (port, url) = (inner
        .and_then(|inner| Some((reqwest::Url::parse(&inner.url).ok()?.port()?, inner.url))))
    .ok_or_else(|| Error::Daemon("the daemon ended as it started in the emulated host".into()))?;
    let mut signals = Signals::new()?;
    let status = tokio::select! {
        status = daemon.wait() => status?,
        error = host.relay_outward(listener, (Ipv4Addr::LOCALHOST, port).into()) => return Err(error.into()),
        error = announce(url) => return Err(error),
        () = visitors.relay(host.clone()) => return Ok(()),
        signal = signals.next() => {
            daemon.signal(signal.into()).await?;
            daemon.wait().await?
        }
    };
    if !status.success() {
        return Err(Error::Daemon(format!("the daemon in the emulated host ended with {status}")));
    }
    // Its VMMs hold its standard error too, so the end of the log may never come.
    let _ = tokio::time::timeout(std::time::Duration::from_millis(100), log).await;
    Ok(())
}
