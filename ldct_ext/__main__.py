from ldct_ext.cli import main

main()
