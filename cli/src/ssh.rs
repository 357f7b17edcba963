//! `ssh`: OpenSSH to the guest's own server, through the API. It has a key and host keys of its own, and
//! never touches the user's `~/.ssh`.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use slipway_api::wire::{SshAccess, SshKeyRequest};
use slipway_control::Home;
use slipway_control::home::{variable, write_private};
use tokio::io::{AsyncWriteExt, BufReader};

use crate::client::{Call, Client};
use crate::{Error, Result, network, output};

const PORT: u16 = 22;
const BUFFER: usize = 256 << 10;

#[derive(clap::Args)]
pub(crate) struct Ssh {
    id: String,
    /// Print an ssh_config entry, for ssh, scp, rsync and editors
    #[arg(long, conflicts_with = "arguments")]
    config: bool,
    /// Join standard input and output to the sandbox's SSH server, as a ProxyCommand
    #[arg(long, hide = true, conflicts_with_all = ["config", "arguments"])]
    stdio: bool,
    /// What ssh takes after the host: options, then a command
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, value_name = "ARGUMENTS")]
    arguments: Vec<String>,
}

impl Ssh {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        let home = Home::from_environment()?;
        let folder = home.path().join("ssh");
        let key = own_key(&home, &folder)?;
        let authorize = async || {
            let public = key.with_extension("pub");
            let key = std::fs::read_to_string(&public)
                .map_err(Error::io(format!("reading {}", public.display())))?;
            let call = client.post(&["sandboxes", &self.id, "sshkey"]);
            call.json(&SshKeyRequest { key, endpoint: Some(false) }).read::<SshAccess>().await
        };
        if self.stdio {
            // Just after a resume the server is not listening yet, and authorizing waits for it.
            let stream = match network::connect(&client, &self.id, PORT).await {
                Ok(stream) => stream,
                Err(_) => network::connect(&client, &authorize().await?.id, PORT).await?,
            };
            return relay(stream).await.map_err(Error::io("relaying SSH"));
        }
        let SshAccess { id, ssh_user, host_key, .. } = authorize().await?;
        if !slipway_control::ids::is_sandbox(&id)
            || [&ssh_user, &host_key].iter().any(|text| text.contains(char::is_control))
        {
            return Err(Error::Daemon("the daemon's answer is not fit for an SSH configuration".into()));
        }
        let known_hosts = folder.join(format!("{id}.known_hosts"));
        write_private(&known_hosts, format!("{id} {host_key}\n").as_bytes())?;
        let options = [
            format!("User {ssh_user}"),
            format!("ProxyCommand {}", proxy_command(&home, &id)?),
            format!("IdentityFile {}", quoted_path(&key)),
            "IdentitiesOnly yes".into(),
            format!("HostKeyAlias {id}"),
            format!("UserKnownHostsFile {}", quoted_path(&known_hosts)),
            "StrictHostKeyChecking yes".into(),
            // A guest is not to be trusted with these because `Host *` has them on.
            "ForwardAgent no".into(),
            "ForwardX11 no".into(),
        ];
        if self.config {
            let is_plain = self.id.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
            let alias = if is_plain && self.id != id { format!(" {}", self.id) } else { String::new() };
            return output::bytes(format!("Host {id}{alias}\n  {}\n", options.join("\n  ")).as_bytes());
        }
        let mut ssh = Command::new("ssh");
        ssh.args(options.iter().flat_map(|option| ["-o", option])).arg(id).args(self.arguments);
        Err(Error::io("running ssh, from OpenSSH's client")(ssh.exec()))
    }
}

/// The private key's file, which is made on first use.
fn own_key(home: &Home, folder: &Path) -> Result<PathBuf> {
    let key = folder.join("id_ed25519");
    if key.exists() {
        return Ok(key);
    }
    home.create()?;
    let make = || {
        let draft = tempfile::tempdir_in(home.path())?;
        let mut keygen = Command::new("ssh-keygen");
        keygen
            .args(["-q", "-t", "ed25519", "-N", "", "-C", "slipway", "-f"])
            .arg(draft.path().join("id_ed25519"));
        if !keygen.stdin(Stdio::null()).stdout(Stdio::null()).status()?.success() {
            return Err(std::io::Error::other("it failed"));
        }
        // Of two that race, both use the winner's key.
        std::fs::rename(draft.path(), folder).or_else(|error| if key.exists() { Ok(()) } else { Err(error) })
    };
    make().map_err(Error::io(format!("making {} with ssh-keygen", key.display())))?;
    Ok(key)
}

fn quoted_path(path: &Path) -> String {
    format!("\"{}\"", path.to_string_lossy().replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%"))
}

/// Names the same daemon from any environment. A remote one's token is left to `SLIPWAY_TOKEN`.
fn proxy_command(home: &Home, id: &str) -> Result<String> {
    let program = std::env::current_exe().map_err(Error::io("finding this program"))?;
    let mut words = vec!["env".to_owned()];
    words.extend(variable("SLIPWAY_HOME").map(|_| format!("SLIPWAY_HOME={}", home.path().display())));
    words.extend(variable("SLIPWAY_URL").map(|url| format!("SLIPWAY_URL={url}")));
    words.extend([&program.to_string_lossy(), "ssh", "--stdio", id].map(String::from));
    let quote = |word: &String| match word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-=:".contains(c))
    {
        true => word.clone(),
        false => format!("'{}'", word.replace('\'', r"'\''").replace('%', "%%")),
    };
    Ok(words.iter().map(quote).collect::<Vec<_>>().join(" "))
}

/// Ends when the server has finished, whether or not the input has.
async fn relay(stream: reqwest::Upgraded) -> std::io::Result<()> {
    let (from, mut to) = tokio::io::split(stream);
    tokio::spawn(async move {
        tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, tokio::io::stdin()), &mut to).await?;
        to.shutdown().await
    });
    match tokio::io::copy_buf(&mut BufReader::with_capacity(BUFFER, from), &mut tokio::io::stdout()).await {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.map(drop),
    }
}
