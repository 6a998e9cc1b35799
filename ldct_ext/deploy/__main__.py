from ldct_ext.deploy.app import main

main()
