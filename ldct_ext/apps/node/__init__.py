"""The DICOM node: scans in from a scanner, denoised series out to an archive."""
