//! The certificate of public URLs: the operator's, or one from an authority that the home keeps.

use std::error::Error as StdError;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, NameConstraints, PKCS_ECDSA_P256_SHA256,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use slipway_control::home::{read_if_present, write_private};
use slipway_control::{Config, Error, Home, describe};
use tokio_rustls::TlsAcceptor;

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);
type Result<T> = std::result::Result<T, Box<dyn StdError>>;

/// Apple's systems refuse a certificate that lasts more than 825 days. Each daemon signs a new one.
const DAYS: i64 = 800;
const AUTHORITY_DAYS: i64 = 20 * 365;

pub fn acceptor(config: &Config) -> slipway_control::Result<TlsAcceptor> {
    let hosting = &config.settings.hosting;
    let identity = given(&config.home, &hosting.certificate, &hosting.key);
    present("public URLs", identity.unwrap_or_else(|| sign(&config.home, &hosting.domain)))
}

/// For the API, which has TLS only with a certificate of the operator's.
pub fn api_acceptor(config: &Config) -> slipway_control::Result<Option<TlsAcceptor>> {
    let api = &config.settings.api;
    given(&config.home, &api.certificate, &api.key).map(|identity| present("the API", identity)).transpose()
}

fn given(home: &Home, chain: &Option<PathBuf>, key: &Option<PathBuf>) -> Option<Result<Identity>> {
    match (chain, key) {
        (Some(chain), Some(key)) => Some(read(&home.path().join(chain), &home.path().join(key))),
        (None, None) => None,
        _ => Some(Err("set both certificate and key, or neither".into())),
    }
}

fn present(purpose: &str, identity: Result<Identity>) -> slipway_control::Result<TlsAcceptor> {
    let build = || -> Result<_> {
        let (chain, key) = identity?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder =
            rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        Ok(builder.with_no_client_auth().with_single_cert(chain, key)?)
    };
    build().map(|server| Arc::new(server).into()).map_err(|error| Error::Settings {
        path: format!("the certificate for {purpose}"),
        problem: describe(&*error),
    })
}

fn read(chain: &Path, key: &Path) -> Result<Identity> {
    let failed = |path: &Path, error| format!("reading {}: {error}", path.display());
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect);
    Ok((
        certificates.map_err(|error| failed(chain, error))?,
        PrivateKeyDer::from_pem_file(key).map_err(|error| failed(key, error))?,
    ))
}

fn parameters(name: &str, names: Vec<String>, days: i64) -> Result<CertificateParams> {
    let from_now = |days: i64| {
        let date =
            jiff::tz::Offset::UTC.to_datetime(Timestamp::now() + SignedDuration::from_hours(24 * days));
        rcgen::date_time_ymd(date.year().into(), date.month() as u8, date.day() as u8)
    };
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    (parameters.not_before, parameters.not_after) = (from_now(-1), from_now(days));
    Ok(parameters)
}

/// The authority can vouch for the one domain and nothing else, so trusting it risks no other site.
fn sign(home: &Home, domain: &str) -> Result<Identity> {
    let mut authority = parameters("slipway local authority", Vec::new(), AUTHORITY_DAYS)?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let addresses = [CidrSubnet::from_v4_prefix([0; 4], 0), CidrSubnet::from_v6_prefix([0; 16], 0)];
    authority.name_constraints = Some(NameConstraints {
        permitted_subtrees: vec![GeneralSubtree::DnsName(domain.into())],
        excluded_subtrees: addresses.map(GeneralSubtree::IpAddress).into(),
    });
    let (file, generate) = (home.authority(domain), || KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256));
    let key_file = file.with_extension("key");
    let authority_key = match read_if_present(&key_file)?.filter(|_| file.exists()) {
        Some(pem) => KeyPair::from_pem(&pem)?,
        None => {
            let key = generate()?;
            write_private(&key_file, key.serialize_pem().as_bytes())?;
            write_private(&file, authority.self_signed(&key)?.pem().as_bytes())?;
            key
        }
    };
    let (mut site, key) = (parameters("slipway sandboxes", vec![format!("*.{domain}")], DAYS)?, generate()?);
    site.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    site.use_authority_key_identifier_extension = true;
    let certificate = site.signed_by(&key, &Issuer::new(authority, authority_key))?;
    Ok((vec![certificate.der().clone()], PrivateKeyDer::Pkcs8(key.serialize_der().into())))
}
