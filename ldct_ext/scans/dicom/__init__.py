"""Find, read and write DICOM."""
