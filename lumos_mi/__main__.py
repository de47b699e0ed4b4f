from lumos_mi.cli.main import main

main()
