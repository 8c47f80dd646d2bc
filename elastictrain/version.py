"""The version of this copy. Nodes read it here, since they have no package metadata."""

VERSION = "0.2.0"
FIRST_RELEASE = "0.1.0"  # it recorded no version, so whatever has none is from it
