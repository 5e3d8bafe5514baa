//! Lets reqsign's credential providers use the engine's transport, files and programs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use bytes::Bytes;
use object_store::aws::AwsCredential;
use reqsign_aws_core::Credential;
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, ErrorKind, FileRead, HttpSend, ProvideCredential, StaticEnv,
};
use ring::{digest, hmac};
use ureq::http::{Request, Response};

use super::profile::Files;
use crate::storage::remote::credentials::{Key, Source, is_printable};
use crate::storage::remote::failure::Failure;
use crate::storage::remote::program::Program;
use crate::storage::remote::transport::Transport;
use crate::util::process::lock;

/// All that a provider can reach. It sees none of the user's variables, so it does only what it was told.
#[derive(Debug, Clone)]
pub(super) struct Host {
    transport: Transport,
    environment: StaticEnv,
    command: Program,
    oidc_endpoint: Option<String>,
    /// What the provider finds in the config file.
    config: String,
    /// Why a request or the command failed. The library drops that, or quotes what may be secret.
    failure: Arc<Mutex<Option<Failure>>>,
}

impl Host {
    pub fn new(transport: Transport, files: &Files) -> Self {
        let envs = HashMap::from([("AWS_CONFIG_FILE".into(), files.config.to_string_lossy().into_owned())]);
        let environment = StaticEnv { home_dir: std::env::home_dir(), envs };
        let (command, oidc_endpoint, config, failure) = Default::default();
        Self { transport, environment, command, oidc_endpoint, config, failure }
    }

    pub fn with_config(self, config: String) -> Self {
        Self { config, ..self }
    }

    pub fn with_command(self, command: Program) -> Self {
        Self { command, ..self }
    }

    pub fn with_oidc_endpoint(self, oidc_endpoint: Option<String>) -> Self {
        Self { oidc_endpoint, ..self }
    }

    pub fn source(
        self,
        origin: String,
        hint: &str,
        provider: impl ProvideCredential<Credential = Credential>,
    ) -> Source<AwsCredential> {
        let context = Context::new()
            .with_env(self.environment.clone())
            .with_http_send(self.clone())
            .with_command_execute(self.clone())
            .with_file_read(self.clone())
            .with_crypto(Local);
        Source::renewed(origin, hint, move || {
            let provided = futures_executor::block_on(provider.provide_credential(&context));
            match (provided, lock(&self.failure).take()) {
                (Ok(Some(key)), _) => {
                    let expires = key.expires_in.map(|time| time.as_system_time());
                    checked_key(&key.access_key_id, &key.secret_access_key, key.session_token.as_deref(), expires)
                }
                (_, Some(failure)) => Err(failure),
                // These messages are about settings and files, and quote neither.
                (Err(error), _) if error.kind() == ErrorKind::ConfigInvalid => {
                    Err(Failure::Local(error.to_string().split(". Please").next().unwrap_or_default().into()))
                }
                _ => Err(Failure::Local("it did not give a readable key".into())),
            }
        })
    }

    fn keep(&self, failure: Failure) -> reqsign_core::Error {
        let error = reqsign_core::Error::unexpected(failure.to_string());
        *lock(&self.failure) = Some(failure);
        error
    }
}

impl HttpSend for Host {
    async fn http_send(&self, request: Request<Bytes>) -> reqsign_core::Result<Response<Bytes>> {
        let (mut request, body) = request.into_parts();
        // The library has no setting for the server that refreshes an SSO token.
        if let Some(endpoint) = &self.oidc_endpoint
            && request.uri.path() == "/token"
        {
            request.uri = format!("{endpoint}/token").parse()?;
        }
        Ok(self.transport.send(request, &body).map_err(|failure| self.keep(failure))?.map(Bytes::from))
    }
}

impl CommandExecute for Host {
    async fn command_execute(&self, _: &str, _: &[&str]) -> reqsign_core::Result<CommandOutput> {
        let stdout = self.command.output().map_err(|failure| self.keep(failure))?;
        Ok(CommandOutput { status: 0, stdout, stderr: Vec::new() })
    }
}

impl FileRead for Host {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        if self.environment.envs.get("AWS_CONFIG_FILE").is_some_and(|config| config == path) {
            return Ok(self.config.clone().into_bytes());
        }
        Ok(std::fs::read(path)?)
    }
}

#[derive(Debug)]
struct Local;

impl CryptoProvider for Local {
    fn sha1(&self, input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        array(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        array(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }
}

fn array<const N: usize>(hash: impl AsRef<[u8]>) -> reqsign_core::Result<[u8; N]> {
    hash.as_ref().try_into().map_err(|_| reqsign_core::Error::unexpected("a hash has the wrong length"))
}

/// Fails for a key that cannot go into a header.
pub(super) fn checked_key(
    id: &str,
    secret: &str,
    token: Option<&str>,
    expires: Option<SystemTime>,
) -> Result<Key<AwsCredential>, Failure> {
    let token = token.filter(|token| !token.is_empty());
    if id.is_empty() || !token.into_iter().chain([id, secret]).all(is_printable) {
        return Err(Failure::Local("its key is empty, or has a character that keys cannot have".into()));
    }
    Ok(Key::new(AwsCredential { key_id: id.into(), secret_key: secret.into(), token: token.map(Into::into) }, expires))
}
