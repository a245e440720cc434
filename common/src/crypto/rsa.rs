//! The three things that Salt does with RSA: wrap, sign, and X9.31.
//!
//! OpenSSL's general interface looks its algorithms up anew for each use, which adds a tenth to a
//! sign-in. So SHA-1, which minions use unless told otherwise, goes through its direct one.

use openssl::encrypt::{Decrypter, Encrypter};
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Private, Public};
use openssl::rsa::{Padding, Rsa};
use openssl::sha::Sha1;
use openssl::sign::{Signer, Verifier};
use openssl::symm::Cipher;

use super::{Error, Secret};

/// OpenSSL's `RSA_X931_PADDING`, which its Rust binding does not name.
const X931: i32 = 5;
/// What precedes a SHA-1 digest in a signature (RFC 8017, section 9.2).
const SHA1_LABEL: &[u8] = b"\x30\x21\x30\x09\x06\x05\x2b\x0e\x03\x02\x1a\x05\x00\x04\x14";

/// A peer's `enc_algo`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encryption {
    OaepSha1,
    OaepSha224,
}

/// A peer's `sig_algo`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signing {
    Pkcs1Sha1,
    Pkcs1Sha224,
}

impl Encryption {
    /// A peer that names no algorithm means SHA-1.
    pub fn parse(name: Option<&str>) -> Option<Self> {
        match name {
            None | Some("OAEP-SHA1") => Some(Self::OaepSha1),
            Some("OAEP-SHA224") => Some(Self::OaepSha224),
            Some(_) => None,
        }
    }

    fn digest(self) -> MessageDigest {
        if self == Self::OaepSha1 { MessageDigest::sha1() } else { MessageDigest::sha224() }
    }
}

impl Signing {
    pub const ALL: [Self; 2] = [Self::Pkcs1Sha1, Self::Pkcs1Sha224];

    /// A peer that names no algorithm means SHA-1.
    pub fn parse(name: Option<&str>) -> Option<Self> {
        Self::ALL.into_iter().find(|known| name.is_none_or(|name| name == known.name()))
    }

    pub fn name(self) -> &'static str {
        if self == Self::Pkcs1Sha1 { "PKCS1v15-SHA1" } else { "PKCS1v15-SHA224" }
    }

    fn digest(self) -> MessageDigest {
        if self == Self::Pkcs1Sha1 { MessageDigest::sha1() } else { MessageDigest::sha224() }
    }
}

/// Returns the form in which two PEM texts are compared.
pub fn clean_pem(pem: &str) -> String {
    pem.trim_start_matches('\u{feff}').trim().lines().collect::<Vec<_>>().join("\n")
}

#[derive(Clone)]
pub struct PublicKey(Rsa<Public>);

impl PublicKey {
    pub fn parse(pem: &str) -> Result<Self, Error> {
        let rsa = Rsa::public_key_from_pem(pem.as_bytes())
            .or_else(|_| Rsa::public_key_from_pem_pkcs1(pem.as_bytes()))
            .map_err(|_| Error::BadKey("not an RSA public key in PEM form"))?;
        // Strangers choose these numbers, and large ones make every use of the key slow.
        let has_usual_size = (1024..=16384).contains(&rsa.n().num_bits());
        let has_usual_exponent = (2..=64).contains(&rsa.e().num_bits());
        if !has_usual_size || !has_usual_exponent {
            return Err(Error::BadKey(
                "an RSA key must have 1024 to 16384 bits and an ordinary exponent",
            ));
        }
        Ok(Self(rsa))
    }

    /// Encrypts a short secret, such as a session key, for the owner of this key.
    pub fn wrap(&self, secret: &[u8], algorithm: Encryption) -> Result<Vec<u8>, Error> {
        let mut wrapped = vec![0; self.0.size() as usize];
        if algorithm == Encryption::OaepSha1 {
            self.0.public_encrypt(secret, &mut wrapped, Padding::PKCS1_OAEP)?;
            return Ok(wrapped);
        }
        let key = PKey::from_rsa(self.0.clone())?;
        let mut encrypter = Encrypter::new(&key)?;
        encrypter.set_rsa_padding(Padding::PKCS1_OAEP)?;
        encrypter.set_rsa_oaep_md(algorithm.digest())?;
        encrypter.set_rsa_mgf1_md(algorithm.digest())?;
        encrypter.encrypt(secret, &mut wrapped)?;
        Ok(wrapped)
    }

    pub fn verifies(&self, data: &[u8], signature: &[u8], algorithm: Signing) -> bool {
        PKey::from_rsa(self.0.clone())
            .and_then(|key| {
                Verifier::new(algorithm.digest(), &key)?.verify_oneshot(signature, data)
            })
            .unwrap_or(false)
    }

    pub fn verifies_x931(&self, data: &[u8], signature: &[u8]) -> bool {
        let mut recovered = vec![0; self.0.size() as usize];
        signature.len() == recovered.len()
            && self
                .0
                .public_decrypt(signature, &mut recovered, Padding::from_raw(X931))
                .is_ok_and(|len| recovered[..len] == *data)
    }
}

/// One key, held in the forms that OpenSSL's general and direct interfaces take.
#[derive(Clone)]
pub struct PrivateKey {
    general: PKey<Private>,
    direct: Rsa<Private>,
}

impl PrivateKey {
    pub fn generate(bits: u32) -> Result<Self, Error> {
        let direct = Rsa::generate(bits)?;
        Ok(Self { general: PKey::from_rsa(direct.clone())?, direct })
    }

    pub fn parse(pem: &[u8], passphrase: Option<&Secret>) -> Result<Self, Error> {
        // Given no passphrase at all, OpenSSL would ask for one on the terminal.
        let passphrase = passphrase.map_or("", Secret::expose).replace('\0', "");
        PKey::private_key_from_pem_passphrase(pem, passphrase.as_bytes())
            .ok()
            .and_then(|general| Some(Self { direct: general.rsa().ok()?, general }))
            .ok_or(Error::BadKey("not an RSA private key in PEM form, or the wrong passphrase"))
    }

    pub fn pem(&self, passphrase: Option<&Secret>) -> Result<Secret, Error> {
        let pem = match passphrase {
            Some(passphrase) => self.direct.private_key_to_pem_passphrase(
                Cipher::aes_256_cbc(),
                passphrase.expose().as_bytes(),
            )?,
            None => self.direct.private_key_to_pem()?,
        };
        Ok(Secret::new(String::from_utf8_lossy(&pem)))
    }

    pub fn public_pem(&self) -> Result<String, Error> {
        Ok(String::from_utf8_lossy(&self.general.public_key_to_pem()?).into_owned())
    }

    /// Decrypts what [`PublicKey::wrap`] made.
    pub fn unwrap(&self, wrapped: &[u8], algorithm: Encryption) -> Result<Vec<u8>, Error> {
        let mut secret = vec![0; self.direct.size() as usize];
        let len = if algorithm == Encryption::OaepSha1 && wrapped.len() == secret.len() {
            self.direct.private_decrypt(wrapped, &mut secret, Padding::PKCS1_OAEP)?
        } else {
            let mut decrypter = Decrypter::new(&self.general)?;
            decrypter.set_rsa_padding(Padding::PKCS1_OAEP)?;
            decrypter.set_rsa_oaep_md(algorithm.digest())?;
            decrypter.set_rsa_mgf1_md(algorithm.digest())?;
            decrypter.decrypt(wrapped, &mut secret)?
        };
        secret.truncate(len);
        Ok(secret)
    }

    pub fn sign(&self, data: &[u8], algorithm: Signing) -> Result<Vec<u8>, Error> {
        if algorithm == Signing::Pkcs1Sha1 {
            let mut digest = Sha1::new();
            digest.update(data);
            return self.sign_padded(&[SHA1_LABEL, &digest.finish()].concat(), Padding::PKCS1);
        }
        Ok(Signer::new(algorithm.digest(), &self.general)?.sign_oneshot_to_vec(data)?)
    }

    pub fn sign_x931(&self, data: &[u8]) -> Result<Vec<u8>, Error> {
        self.sign_padded(data, Padding::from_raw(X931))
    }

    fn sign_padded(&self, data: &[u8], padding: Padding) -> Result<Vec<u8>, Error> {
        let mut signature = vec![0; self.direct.size() as usize];
        self.direct.private_encrypt(data, &mut signature, padding)?;
        Ok(signature)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_direct_and_the_general_interface_agree() {
        let key = PrivateKey::generate(2048).unwrap();
        let public = PublicKey::parse(&key.public_pem().unwrap()).unwrap();
        for algorithm in Signing::ALL {
            let signature = key.sign(b"data", algorithm).unwrap();
            assert!(public.verifies(b"data", &signature, algorithm));
            assert!(!public.verifies(b"date", &signature, algorithm));
        }
        for algorithm in [Encryption::OaepSha1, Encryption::OaepSha224] {
            let wrapped = public.wrap(b"secret", algorithm).unwrap();
            assert_eq!(key.unwrap(&wrapped, algorithm).unwrap(), b"secret");
            for broken in [&[][..], &wrapped[2..], &[1; 256], &[0xff; 256], &[1; 4096]] {
                assert!(key.unwrap(broken, algorithm).is_err());
            }
        }
    }
}
