//! Picks the one source of keys that the settings ask for.
//!
//! reqsign's own chain is not used, since it goes on to another identity when a source fails.

use std::net::IpAddr;
use std::time::SystemTime;

use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::HttpRequest;
use reqsign_aws_core::{
    AssumeRoleWithWebIdentityCredentialProvider as WebIdentity, ECSCredentialProvider, IMDSv2CredentialProvider,
    ProcessCredentialProvider, SSOCredentialProvider,
};
use ureq::http::{Request, Uri};

use super::library::{Host, checked_key};
use super::profile::Profile;
use super::{CLOUD, Config, usual_endpoint};
use crate::storage::remote::credentials::{Key, Life, Source, time_in};
use crate::storage::remote::failure::{Failure, text_of_element};
use crate::storage::remote::program::Program;
use crate::storage::remote::provider::checked_endpoint;
use crate::storage::remote::transport::{Transport, Transports};
use crate::util::environment::Variables;
use crate::util::error::{Error, Result};
use crate::util::http::{MetadataPermit, Route, address_in};

const ROLE_SWITCH: &str = "TENSORKEEP_AWS_INSTANCE_ROLE";
const KEY_VARIABLES: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
const SESSION_NAME: &str = "tensorkeep";
/// Where ECS and EKS serve a container's key.
const CONTAINER_HOSTS: [&str; 3] = ["169.254.170.2", "169.254.170.23", "[fd00:ec2::23]"];

type Found = Result<Option<Source<AwsCredential>>>;

pub(super) struct Chain<'a> {
    pub config: &'a Config<'a>,
    pub transports: &'a Transports,
    pub sso: &'a SSOCredentialProvider,
}

impl Chain<'_> {
    pub fn source(&self, key_was_refused: bool) -> Result<Source<AwsCredential>> {
        let Config { settings, profile, .. } = self.config;
        // The variable may be set for other programs, beside a key that is meant for the store.
        let has_key = settings.variables.get(KEY_VARIABLES[0]).or(profile.get("aws_access_key_id")).is_some();
        if settings.is_unsigned() && !has_key {
            let nothing = AwsCredential { key_id: String::new(), secret_key: String::new(), token: None };
            return Ok(Source::fixed("nowhere", Life::NoKey, Key::new(nothing, None)));
        }
        let in_order: [&dyn Fn() -> Found; 5] = [
            &|| self.environment(key_was_refused),
            &|| self.profile(&self.config.profile, &[]),
            &|| self.web_identity_in_variables(),
            &|| self.container(),
            &|| self.instance(),
        ];
        let found = in_order.iter().find_map(|find| find().transpose());
        found.unwrap_or_else(|| Err(self.no_key("no credentials were found")))
    }

    fn unusable(&self, cause: &str) -> Error {
        self.config.settings.unusable(cause)
    }

    fn no_key(&self, cause: &str) -> Error {
        let is_disabled = self.config.settings.variables.is_true("AWS_EC2_METADATA_DISABLED");
        self.unusable(cause).hint(format!(
            "set {}; to use this instance's role, set {ROLE_SWITCH}=1{}; to read a public bucket, set {}=1",
            CLOUD.key_settings,
            if is_disabled { " and unset $AWS_EC2_METADATA_DISABLED" } else { "" },
            CLOUD.unsigned_variable
        ))
    }

    fn host(&self, route: Route) -> Host {
        Host::new(self.transports.to_service(route), &self.config.files)
    }

    fn fixed(&self, origin: String, key: [Option<&str>; 3], expires: Option<SystemTime>) -> Found {
        match key {
            [None, None, _] => Ok(None),
            [Some(id), Some(secret), token] => {
                let key = checked_key(id, secret, token, expires).map_err(|_| {
                    self.unusable(&format!("the key from {origin} has a character that keys cannot have"))
                        .hint("copy it again")
                })?;
                Ok(Some(Source::fixed(origin, if token.is_some() { Life::Temporary } else { Life::Permanent }, key)))
            }
            _ => Err(self
                .unusable(&format!("{origin} has only half of a key"))
                .hint("give both the access key id and the secret access key")),
        }
    }

    /// A program may put a new key in the place of one that expires. If more has changed, it is for another store.
    fn environment(&self, key_was_refused: bool) -> Found {
        let then = &self.config.settings.variables;
        let is_temporary = |variables: &Variables| KEY_VARIABLES.iter().all(|name| variables.get(name).is_some());
        let is_replacement = |now: &Variables| {
            let others = ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE"];
            is_temporary(now) && others.iter().all(|name| then.get(name) == now.get(name))
        };
        let now = (key_was_refused && is_temporary(then)).then(Variables::current).filter(is_replacement);
        let variables = now.as_ref().unwrap_or(then);
        let expires = variables.get("AWS_CREDENTIAL_EXPIRATION").and_then(time_in);
        self.fixed("the environment".into(), KEY_VARIABLES.map(|name| variables.get(name)), expires)
    }

    /// The order is boto3's. `above` names the profiles whose roles are assumed with this one's key.
    fn profile(&self, profile: &Profile, above: &[&str]) -> Found {
        let name = &profile.name;
        let key = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"].map(|name| profile.get(name));
        let own_key = || self.fixed(format!("the profile {name:?}"), key, None);
        let has_key = key[0].or(key[1]).is_some();
        if has_key && !above.is_empty() {
            return own_key();
        }
        if let Some(role) = profile.get("role_arn") {
            return match profile.get("web_identity_token_file") {
                Some(file) => self.web_identity(role, file, profile.get("role_session_name")),
                None => self.assumed_role(profile, role, above),
            };
        }
        if profile.get("sso_account_id").or(profile.get("sso_role_name")).is_some() {
            return self.single_sign_on(profile);
        }
        if profile.has_key_in_credentials_file {
            return own_key();
        }
        if profile.get("login_session").is_some() {
            let words = ["aws", "configure", "export-credentials", "--format", "process", "--profile", name];
            let hint = "run `aws login` for that profile";
            return Ok(Some(self.process(
                format!("the login of the profile {name:?}"),
                hint,
                words.map(Into::into).into(),
            )));
        }
        let Some(command) = profile.get("credential_process") else { return own_key() };
        let command = if cfg!(windows) { command.replace('\\', "\\\\") } else { command.into() };
        let origin = format!("the credential_process of the profile {name:?}");
        let words = shlex::split(&command)
            .ok_or_else(|| self.unusable(&format!("{origin} has an open quote")).hint("add the closing quote"))?;
        Ok(Some(self.process(origin, "run that command yourself, to see what it needs", words)))
    }

    fn process(&self, origin: String, hint: &str, words: Vec<String>) -> Source<AwsCredential> {
        // The library knows only double quotes, so the host runs the words, whatever command it is handed.
        let provider = ProcessCredentialProvider::new().with_command("credential_process");
        self.host(Route::Usual)
            .with_command(Program::new(words, self.transports.timeout))
            .source(origin, hint, provider)
    }

    fn single_sign_on(&self, profile: &Profile) -> Found {
        let mut provider = self.sso.clone().with_profile("default");
        if let Some(endpoint) = self.config.endpoint("sso")? {
            provider = provider.with_endpoint(format!("{endpoint}/federation/credentials"));
        }
        let host = self.host(Route::Usual).with_oidc_endpoint(self.config.endpoint("sso_oidc")?);
        let host = host.with_config(self.config.files.sso_config(profile)?);
        let origin = format!("the SSO login of the profile {:?}", profile.name);
        Ok(Some(host.source(origin, "run `aws sso login` for that profile", provider)))
    }

    fn sts_endpoint(&self) -> Result<String> {
        Ok(self.config.endpoint("sts")?.unwrap_or(usual_endpoint("sts", self.config.region()?)))
    }

    fn assumed_role(&self, profile: &Profile, role: &str, above: &[&str]) -> Found {
        let name = profile.name.as_str();
        let fault = |cause: &str, hint: &str| self.unusable(&format!("the profile {name:?} {cause}")).hint(hint);
        if profile.get("mfa_serial").is_some() {
            let hint = "nobody can type a code during a run, so use a credential_process that keeps the session open";
            return Err(fault("asks for an MFA code", hint));
        }
        if above.contains(&name) {
            return Err(fault(
                "has a source_profile that leads back to itself",
                "end the chain of source_profile with a profile that has a key",
            ));
        }
        let base = match (profile.get("source_profile"), profile.get("credential_source")) {
            (Some(source), None) => match self.config.files.profile(source)? {
                Some(source) => self.profile(&source, &[above, &[name]].concat())?,
                None => {
                    return Err(fault(&format!("names the missing profile {source:?}"), "check its source_profile"));
                }
            },
            (None, Some(source)) if source.eq_ignore_ascii_case("Environment") => self.environment(false)?,
            (None, Some(source)) if source.eq_ignore_ascii_case("EcsContainer") => self.container()?,
            (None, Some(source)) if source.eq_ignore_ascii_case("Ec2InstanceMetadata") => self.instance()?,
            _ => {
                let hint = "give either source_profile, or credential_source as Environment, EcsContainer or \
                            Ec2InstanceMetadata";
                return Err(fault("has a role_arn, but does not say which key to assume the role with", hint));
            }
        };
        let base =
            base.ok_or_else(|| self.no_key(&format!("there is no key to assume the role of the profile {name:?}")))?;
        let optional = [("ExternalId", "external_id"), ("DurationSeconds", "duration_seconds")];
        let form = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("Action", "AssumeRole"), ("Version", "2011-06-15"), ("RoleArn", role)])
            .append_pair("RoleSessionName", profile.get("role_session_name").unwrap_or(SESSION_NAME))
            .extend_pairs(optional.iter().filter_map(|(field, setting)| Some((field, profile.get(setting)?))))
            .finish();
        let (endpoint, region) = (self.sts_endpoint()?, self.config.region()?.to_owned());
        let transport = self.transports.to_service(Route::Usual);
        let hint = "check its role_arn, and that the role trusts the source and allows it sts:AssumeRole";
        let fetch = move || assume_role(&transport, &endpoint, &region, &form, &base.fetch()?.secret);
        Ok(Some(Source::renewed(format!("the role of the profile {name:?}"), hint, fetch)))
    }

    fn web_identity_in_variables(&self) -> Found {
        let variable = |name| self.config.variable(name);
        match (variable("AWS_ROLE_ARN"), variable("AWS_WEB_IDENTITY_TOKEN_FILE")) {
            (Some(role), Some(file)) => self.web_identity(role, file, variable("AWS_ROLE_SESSION_NAME")),
            (None, Some(_)) => Err(self
                .unusable("$AWS_WEB_IDENTITY_TOKEN_FILE is set, but $AWS_ROLE_ARN is not")
                .hint("set $AWS_ROLE_ARN to the role to assume")),
            (_, None) => Ok(None),
        }
    }

    fn web_identity(&self, role: &str, file: &str, session: Option<&str>) -> Found {
        let provider = WebIdentity::with_config(role.into(), file.into())
            .with_role_session_name(session.unwrap_or(SESSION_NAME).into())
            .with_sts_endpoint(self.sts_endpoint()?);
        let hint = "check the token's file, and that the role trusts its issuer";
        Ok(Some(self.host(Route::Usual).source("the web identity".into(), hint, provider)))
    }

    fn container(&self) -> Found {
        let variable = |name| self.config.variable(name);
        let relative = variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
        let relative = relative.map(|path| format!("http://{}/{}", CONTAINER_HOSTS[0], path.trim_start_matches('/')));
        let Some(url) = relative.or(variable("AWS_CONTAINER_CREDENTIALS_FULL_URI").map(Into::into)) else {
            return Ok(None);
        };
        if !url.parse().is_ok_and(|uri| may_serve_container(&uri)) {
            return Err(self
                .unusable("$AWS_CONTAINER_CREDENTIALS_FULL_URI is not valid, or would send a key unencrypted")
                .hint("give an https:// URL, or one on this machine"));
        }
        let mut provider = ECSCredentialProvider::new().with_endpoint(url);
        if let Some(file) = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE") {
            provider = provider.with_auth_token_file(file);
        } else if let Some(token) = variable("AWS_CONTAINER_AUTHORIZATION_TOKEN") {
            provider = provider.with_auth_token(token);
        }
        let hint = "check that the task or pod has a role, and that the $AWS_CONTAINER_ variables are right";
        Ok(Some(self.host(Route::Direct).source("the container's role".into(), hint, provider)))
    }

    fn instance(&self) -> Found {
        let variables = &self.config.settings.variables;
        let permit = MetadataPermit::if_switched_on(variables, ROLE_SWITCH);
        let Some(permit) = permit.filter(|_| !variables.is_true("AWS_EC2_METADATA_DISABLED")) else { return Ok(None) };
        let mut provider = IMDSv2CredentialProvider::new();
        let setting = "AWS_EC2_METADATA_SERVICE_ENDPOINT";
        if let Some(endpoint) = self.config.get(setting, "ec2_metadata_service_endpoint") {
            provider = provider.with_endpoint(checked_endpoint(endpoint, &format!("${setting}"))?);
        }
        let hint = "check that this machine has a role, or give a key";
        Ok(Some(self.host(Route::Metadata(permit)).source("the instance role".into(), hint, provider)))
    }
}

fn may_serve_container(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default();
    let is_local = host == "localhost" || address_in(host).as_ref().is_some_and(IpAddr::is_loopback);
    uri.scheme_str() == Some("https") || is_local || CONTAINER_HOSTS.contains(&host)
}

/// reqsign sends this as a GET and takes only AWS's own ARNs. MinIO needs the POST that boto3 sends.
fn assume_role(
    transport: &Transport,
    endpoint: &str,
    region: &str,
    form: &str,
    key: &AwsCredential,
) -> Result<Key<AwsCredential>, Failure> {
    let unsent = |_| Failure::Local("the request cannot be signed".into());
    let request = Request::post(format!("{endpoint}/")).header("content-type", "application/x-www-form-urlencoded");
    let mut request: HttpRequest = request.body(form.to_owned().into()).map_err(|_| unsent(()))?;
    AwsAuthorizer::new(key, "sts", region).try_authorize(&mut request, None).map_err(|_| unsent(()))?;
    let answer = transport.send(request.into_parts().0, form.as_bytes())?;
    let element = |name| text_of_element(answer.body(), name).ok_or(Failure::InvalidResponse);
    let expires = time_in(&element("Expiration")?).ok_or(Failure::InvalidResponse)?;
    checked_key(&element("AccessKeyId")?, &element("SecretAccessKey")?, Some(&element("SessionToken")?), Some(expires))
}
